//! Makes a rental's cloud calls, one at a time. Each comes from the record, and its result goes
//! there before the next, so a new server goes on by repeating the last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_clouds::{CloudError, DesiredResources, ErrorKind, Order, Reached, Scope};
use fabrun_spec::ServerConfig;
use uuid::Uuid;

use super::super::{Control, Controller};
use super::calendar::Watch;
use crate::provisioning::Provisioner;
use crate::rental::{CloudFleet, FailedOffer, Purchase, Stage, explain_failed_offers};

/// The worker looks at the record at least this often.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Between looks at a region in which a node is out of reach.
const SUSPICIOUS: Duration = Duration::from_secs(5);

/// Between two revisits of a fleet's orders, and the same while a node is out of reach or after a first failure.
const REVISITS: (Duration, Duration) = (Duration::from_secs(300), Duration::from_secs(10));

enum Call {
    /// The next step of the purchase in this record.
    Buy(Box<CloudFleet>),
    Tidy(Scope, Box<DesiredResources>),
    Revisit(Vec<Order>),
}

enum Progress {
    Chosen(Option<Box<Order>>, Vec<FailedOffer>),
    Launched(Vec<String>),
    Reached(Option<Vec<Reached>>),
}

impl Control {
    pub(in crate::control) async fn work_on_rental(self, id: Uuid) {
        loop {
            let mut controller = self.read().await;
            let Some(tended) = controller.rentals.get(&id) else { return };
            let (wake, name, config) =
                (tended.wake.clone(), tended.record.name().to_owned(), controller.config.clone());
            let next = controller.next_call(id);
            drop(controller);
            match next {
                Some((due, call)) if due <= Instant::now() => {
                    if let Err(error) = self.make_call(id, &name, config, call).await {
                        tracing::error!("the last call for {name} will be made again: {error:#}");
                        tokio::time::sleep(LONGEST_WAIT).await;
                    }
                }
                next => {
                    let wait = next.map_or(LONGEST_WAIT, |(due, _)| LONGEST_WAIT.min(due - Instant::now()));
                    let _ = tokio::time::timeout(wait, wake.notified()).await;
                }
            }
        }
    }

    async fn make_call(&self, id: Uuid, name: &str, config: Arc<ServerConfig>, call: Call) -> Result<()> {
        let session = self.sessions.of(name, &config);
        let note = |error: &CloudError| {
            tracing::warn!("fleet {name}: {error}");
            if error.kind == ErrorKind::Credentials {
                self.sessions.close(name);
            }
        };
        let mut controller;
        match call {
            Call::Buy(rental) => {
                let shopper = Provisioner { session, config, rental: *rental };
                let Some(purchase) = &shopper.rental.purchase else { return Ok(()) };
                let result = self.store.lease.while_held(advance(&shopper, purchase)).await.inspect_err(note);
                controller = self.read().await;
                controller.purchase_answered(id, purchase, result).await?;
            }
            Call::Tidy(scope, keep) => {
                // A server that has been replaced would remove what its successor has bought.
                let tidy = async { session.cloud(scope.backend)?.garbage_collect(&scope, &keep).await };
                let result = self.store.lease.while_held(tidy).await.inspect_err(note);
                controller = self.read().await;
                if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Credentials) {
                    let _ = controller.refresh_config();
                }
                controller.tidy_answered(id, &scope, &keep, result).await?;
            }
            Call::Revisit(orders) => {
                let (mut ends, mut failure) = (Vec::new(), None);
                for order in &orders {
                    let cloud = || session.cloud(order.request.offer.backend);
                    let admit = self.store.lease.while_held(async { cloud()?.admit_server(order).await });
                    failure = admit.await.inspect_err(note).err().or(failure);
                    let end = async { cloud()?.ends_at(order).await }.await.inspect_err(note).ok().flatten();
                    ends.extend(
                        end.filter(|end| Some(*end) != order.site.ends_at).map(|end| (order.token, end)),
                    );
                }
                controller = self.read().await;
                controller.rentals.entry(id).and_modify(|tended| {
                    let calendar = &mut tended.calendar;
                    calendar.shut_out = failure.map(|error| (error, calendar.shut_out.is_some()));
                    calendar.revisited_at = Some(Instant::now());
                });
                for (token, end) in ends {
                    let extend = |record: &mut CloudFleet| {
                        record
                            .lots
                            .iter_mut()
                            .filter(|lot| lot.order.token == token)
                            .for_each(|lot| lot.order.site.ends_at = Some(end))
                    };
                    controller.change_rental(id, extend).await?;
                }
            }
        }
        controller.settle().await;
        Ok(())
    }
}

async fn advance(shopper: &Provisioner, purchase: &Purchase) -> fabrun_clouds::Result<Progress> {
    let cloud = |order: &Order| shopper.session.cloud(order.request.offer.backend);
    Ok(match &purchase.stage {
        Stage::Choosing => {
            let (offers, mut misses) = (shopper.survey().await?.offers, purchase.misses.clone());
            Progress::Chosen(shopper.first_order(&offers, &mut misses).await?.map(Box::new), misses)
        }
        Stage::Ordered(order) => Progress::Launched(cloud(order)?.launch(order).await?),
        Stage::Starting(lot) | Stage::Booting(lot) => {
            let instances: Vec<_> = lot.nodes.iter().map(|node| node.instance.clone()).collect();
            Progress::Reached(cloud(&lot.order)?.reach(&lot.order, &instances).await?)
        }
    })
}

impl Controller {
    /// The call that is due first.
    fn next_call(&mut self, id: Uuid) -> Option<(Instant, Call)> {
        let record = &self.rentals.get(&id)?.record;
        let is_held_up = self.namesakes(record.name()).any(CloudFleet::is_vacating);
        let is_suspicious = record.nodes().iter().any(|(_, node)| self.hosts[&node.host].failure().is_some())
            || record.incoming().is_some();
        let (tended, now) = (self.rentals.get_mut(&id)?, Instant::now());
        let (record, calendar) = (&tended.record, &mut tended.calendar);
        let stage = record.purchase.as_ref().map(|purchase| (&purchase.stage, &purchase.pause));
        let retry = calendar.purchase.due.unwrap_or(now);
        let purchase_due = match stage {
            None | Some((Stage::Booting(_), _)) => None,
            Some(_) if record.is_purchase_overdue() => None,
            Some((Stage::Choosing, _)) if is_held_up => None,
            Some((Stage::Choosing, Some((until, _)))) => {
                Some(retry.max(now + Duration::from_millis((until - fabrun_protocol::now()).max(0) as u64)))
            }
            Some(_) => Some(retry),
        };
        calendar.watches.retain(|scope, _| record.has_footprint(scope));
        let looks = record.footprints.iter().filter_map(|footprint| {
            let (scope, keep) = (&footprint.scope, record.keep(&footprint.scope));
            // Its instances are not known yet, or are in the middle of getting their addresses.
            let purchase =
                record.purchase.as_ref().filter(|purchase| !matches!(purchase.stage, Stage::Booting(_)));
            if purchase.and_then(Purchase::order).is_some_and(|order| order.scope() == *scope) {
                calendar.watches.remove(scope);
                return None;
            }
            let watch = calendar.watches.entry(scope.clone()).or_default();
            if watch.keep != keep {
                *watch = Watch::of(keep.clone());
            }
            let sooner = watch
                .looked_at
                .filter(|_| is_suspicious && watch.repeat.error.is_none())
                .map(|at| at + SUSPICIOUS);
            let due = watch.repeat.due.unwrap_or(now);
            Some((sooner.map_or(due, |sooner| sooner.min(due)), Call::Tidy(scope.clone(), keep.into())))
        });
        let mut calls: Vec<_> = looks.collect();
        if record.all_lots().next().is_some() {
            let is_urgent = is_suspicious || matches!(calendar.shut_out, Some((_, false)));
            let due =
                calendar.revisited_at.map_or(now, |at| at + if is_urgent { REVISITS.1 } else { REVISITS.0 });
            calls.push((due, Call::Revisit(record.all_lots().map(|lot| lot.order.clone()).collect())));
        }
        let look = calls.into_iter().min_by_key(|(due, _)| *due);
        match purchase_due {
            Some(due) if look.as_ref().is_none_or(|(other, _)| due <= *other) => {
                Some((due, Call::Buy(Box::new(record.clone()))))
            }
            _ => look,
        }
    }

    async fn purchase_answered(
        &mut self,
        id: Uuid,
        asked: &Purchase,
        result: fabrun_clouds::Result<Progress>,
    ) -> Result<()> {
        let Some(tended) = self.rentals.get_mut(&id) else { return Ok(()) };
        let mut repeat = std::mem::take(&mut tended.calendar.purchase);
        if tended.record.purchase.as_ref().is_none_or(|purchase| purchase.id != asked.id) {
            // It was given up during the call. Whatever else it has made is found by its tags.
            let (Ok(Progress::Launched(instances)), Some(order)) = (result, asked.order()) else {
                return Ok(());
            };
            return self.change_rental(id, |record| record.send_back(order, instances)).await;
        }
        match result {
            Ok(Progress::Chosen(Some(order), misses)) => {
                self.change_rental(id, |record| record.ordered(*order, misses)).await
            }
            Ok(Progress::Chosen(None, misses)) => {
                self.search_failed(id, explain_failed_offers(&misses)).await
            }
            Ok(Progress::Launched(instances)) if instances.len() == asked.count as usize => {
                self.change_rental(id, |record| record.launched(instances)).await
            }
            Ok(Progress::Launched(instances)) => {
                let error = CloudError::no_capacity(format!(
                    "the cloud gave {} of {} instances",
                    instances.len(),
                    asked.count
                ));
                self.change_rental(id, |record| record.missed(error)).await
            }
            Ok(Progress::Reached(Some(reached))) => {
                self.change_rental(id, |record| record.reached(reached)).await
            }
            Ok(Progress::Reached(None)) => {
                repeat.poll_again();
                tended.calendar.purchase = repeat;
                Ok(())
            }
            // An order with no clear answer is repeated, or rolled back, and never followed by another.
            Err(error) if error.is_passing() => {
                repeat.failed(error);
                if let Some(error) = repeat.obstacle() {
                    return self.fail_purchase(id, error.clone()).await;
                }
                tended.calendar.purchase = repeat;
                Ok(())
            }
            Err(error) if error.is_local() && asked.order().is_some() => {
                self.change_rental(id, |record| record.missed(error)).await
            }
            Err(error) => self.fail_purchase(id, error).await,
        }
    }

    async fn search_failed(&mut self, id: Uuid, error: CloudError) -> Result<()> {
        if error.kind == ErrorKind::Capacity && self.rentals[&id].record.waits_for_capacity() {
            return self.change_rental(id, |record| record.pause_search(error.message)).await;
        }
        self.fail_purchase(id, error).await
    }
}
