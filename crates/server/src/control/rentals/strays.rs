//! What has fabrun's tags in a cloud, and no record here.

use anyhow::Result;
use fabrun_clouds::{DesiredResources, Owner, Scope};
use fabrun_protocol::api::{Stray, StrayList, StrayRemoval};
use fabrun_protocol::cloud::Resource;
use fabrun_spec::Problem;

use super::super::{Control, Controller};
use crate::refusal::conflict;

impl Controller {
    fn explains(&self, scope: &Scope) -> bool {
        self.rentals.get(&scope.owner.fleet_id).is_some_and(|tended| tended.record.has_footprint(scope))
    }
}

impl Control {
    pub async fn strays(&self) -> Result<StrayList> {
        let session = self.sessions.open(&*self.fresh_config().await?, false);
        let mut list = StrayList { strays: Vec::new(), warnings: Vec::new() };
        for cloud in session.clouds().map_err(Problem::from)? {
            let tagged = match cloud.tagged().await {
                Ok(tagged) => tagged,
                Err(error) => {
                    list.warnings.push(error.to_string());
                    continue;
                }
            };
            list.warnings.extend(tagged.warnings);
            let controller = self.read().await;
            for (scope, resources) in
                tagged.resources.into_iter().filter(|(scope, _)| !controller.explains(scope))
            {
                let Scope { owner: Owner { server, fleet_id, fleet }, backend, account, region } = scope;
                let made_here = server == self.sessions.server;
                list.strays.push(Stray {
                    fleet,
                    fleet_id,
                    server_id: server,
                    made_here,
                    backend,
                    account,
                    region,
                    resources,
                });
            }
        }
        Ok(list)
    }

    /// Removes as much as can go at once, and gives what there was.
    pub async fn remove_stray(&self, StrayRemoval { stray, lost }: StrayRemoval) -> Result<Vec<Resource>> {
        let owner = Owner { server: stray.server_id, fleet_id: stray.fleet_id, fleet: stray.fleet };
        let scope = Scope { owner, backend: stray.backend, account: stray.account, region: stray.region };
        let name = &scope.owner.fleet;
        if self.read().await.explains(&scope) {
            return Err(conflict(
                format!("this server has a record of the fleet {name}"),
                "delete it with `fabrun fleet delete`",
            ));
        }
        if scope.owner.server != self.sessions.server && !lost {
            return Err(conflict(
                format!("another server made the fleet {name}"),
                "delete it there, or pass --lost",
            ));
        }
        let session = self.sessions.open(&*self.fresh_config().await?, false);
        let tidied = async {
            session.cloud(scope.backend)?.garbage_collect(&scope, &DesiredResources::default()).await
        };
        Ok(tidied.await.map_err(Problem::from)?.found)
    }
}
