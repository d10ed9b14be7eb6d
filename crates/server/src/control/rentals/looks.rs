//! What a look at one of a fleet's regions shows: what is left over there, and which nodes are gone.

use anyhow::Result;
use fabrun_clouds::{CloudError, Collected, DesiredResources, Scope};
use uuid::Uuid;

use super::super::Controller;

impl Controller {
    pub(super) async fn tidy_answered(
        &mut self,
        id: Uuid,
        scope: &Scope,
        keep: &DesiredResources,
        result: fabrun_clouds::Result<Collected>,
    ) -> Result<()> {
        let Some(tended) = self.rentals.get_mut(&id).filter(|tended| tended.record.keep(scope) == *keep)
        else {
            return Ok(());
        };
        let watch = tended.calendar.watches.entry(scope.clone()).or_default();
        let Collected { running, found, spared } = match result {
            Ok(tidied) => tidied,
            Err(error) => {
                watch.failed(error);
                return Ok(());
            }
        };
        let mut record = tended.record.clone();
        // A node that answers is there, whatever a listing says.
        let nodes = record
            .all_lots()
            .flat_map(|lot| &lot.nodes)
            .filter(|node| keep.instances.contains(&node.instance));
        let silent = nodes.filter(|node| self.hosts.get(&node.host).is_none_or(|host| !host.is_connected()));
        let missing =
            silent.map(|node| node.instance.clone()).filter(|instance| !running.contains(instance)).collect();
        let regions = record.footprints.len();
        // One region's answer does not speak for another's.
        record.is_restored &= !spared.is_empty() || regions > 1;
        if !spared.is_empty() || regions == 1 {
            tended.unrecorded = spared;
        }
        let footprint = record.footprint(scope);
        footprint.is_untidy |= !found.is_empty();
        let shown = watch.looked(found, missing, footprint.is_untidy);
        if shown.is_vacated {
            record.vacated(scope);
        }
        if shown.is_tidy {
            record.tidied(scope);
        }
        if !shown.lost.is_empty() {
            tracing::warn!("the cloud has ended {:?} of the fleet {}", shown.lost, record.name());
            let mut booting = record.incoming().into_iter().flat_map(|lot| &lot.nodes);
            if let Some(node) = booting.find(|node| shown.lost.contains(&node.instance)) {
                record
                    .missed(CloudError::no_capacity(format!("{} ended while it was booting", node.instance)));
            }
            record.release(|node| shown.lost.contains(&node.instance));
        }
        if record == tended.record { Ok(()) } else { self.store_rentals(vec![record]).await }
    }
}
