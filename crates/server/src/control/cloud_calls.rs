//! Makes the calls that the core asks of a cloud.

use fabrun_clouds::{CloudError, ErrorKind, Order, Result};
use fabrun_control::Event;
use fabrun_control::cloud::{CloudCall, CloudFleet, CloudResult, Stage};
use fabrun_protocol::FleetId;
use tracing::Instrument;

use super::{Control, Handles};
use crate::provisioning::Provisioner;

impl Handles {
    pub(super) async fn call_cloud(self: Control, fleet: FleetId, call: CloudCall) {
        let name = match &call {
            CloudCall::Buy(record) | CloudCall::Refresh(record) => record.name(),
            CloudCall::GarbageCollect(scope, _) => &scope.owner.fleet,
        };
        // Needs the leader lease: a cloud would let a replaced server delete what its successor has bought.
        let answer = self.store.lease.while_held(async {
            let result = self.answer(name, &call).await.unwrap_or_else(CloudResult::Failed);
            if let CloudResult::Failed(error) | CloudResult::Refreshed { firewall_error: Some(error), .. } =
                &result
            {
                self.note_cloud_error(name, error).await;
            }
            result
        });
        let result = answer.instrument(tracing::info_span!("fleet", name)).await;
        self.send(Event::Cloud { fleet, result });
    }

    async fn note_cloud_error(&self, fleet: &str, error: &CloudError) {
        tracing::warn!("{error}");
        if error.kind == ErrorKind::Credentials {
            // Drop the session, since the user may have corrected the credentials.
            self.sessions.close(fleet);
            let _ = self.fresh_config().await;
        }
    }

    async fn answer(&self, fleet: &str, call: &CloudCall) -> Result<CloudResult> {
        let config = self.snapshot().config.clone();
        let session = self.sessions.of(fleet, &config);
        let cloud = |order: &Order| session.cloud(order.request.offer.backend);
        Ok(match call {
            CloudCall::GarbageCollect(scope, desired) => {
                let collected = session.cloud(scope.backend)?.garbage_collect(scope, desired).await?;
                tracing::debug!(region = scope.region, running = collected.running.len(), garbage = ?collected.found, "polled");
                CloudResult::Collected(collected)
            }
            CloudCall::Refresh(record) => {
                let (mut ends, mut firewall_error) = (Vec::new(), None);
                for order in record.all_batches().map(|batch| &batch.order) {
                    firewall_error =
                        async { cloud(order)?.admit_server(order).await }.await.err().or(firewall_error);
                    match async { cloud(order)?.ends_at(order).await }.await {
                        Ok(end) => ends.extend(end.map(|end| (order.token, end))),
                        Err(error) => self.note_cloud_error(fleet, &error).await,
                    }
                }
                CloudResult::Refreshed { ends, firewall_error }
            }
            CloudCall::Buy(record) => {
                let purchase = record.purchase.as_ref().expect("the core buys only during a purchase");
                match &purchase.stage {
                    Stage::Choosing => {
                        let provisioner = Provisioner {
                            session: session.clone(),
                            config,
                            fleet: CloudFleet::clone(record),
                        };
                        let offers = provisioner.survey().await?.offers;
                        let mut failed = purchase.failed_offers.clone();
                        let order = provisioner.first_order(&offers, &mut failed).await?;
                        CloudResult::Chosen(order.map(Box::new), failed)
                    }
                    Stage::Ordered(order) => CloudResult::Launched(cloud(order)?.launch(order).await?),
                    Stage::Starting(batch) | Stage::Booting(batch) => {
                        let instances = Vec::from_iter(batch.nodes.iter().map(|node| node.instance.clone()));
                        CloudResult::Reached(cloud(&batch.order)?.reach(&batch.order, &instances).await?)
                    }
                }
            }
        })
    }
}
