//! Plans and offers. They may ask a cloud, so they hold the controller only to read it.

use anyhow::Result;
use fabrun_clouds::{ErrorKind, OfferQuery, Survey};
use fabrun_protocol::api::{
    FleetAction, FleetPlan, FleetRequest, OfferList, OfferRequest, PurchasePlan, RunPlan, Submission,
};
use fabrun_spec::{Env, EnvValue, Problem, Retry};
use uuid::Uuid;

use super::fleets::{Revision, listed_hosts};
use super::{Control, Purpose, fleet_difference};
use crate::access::Caller;
use crate::names::fleet_name;
use crate::provisioning::Provisioner;
use crate::rental::CloudFleet;
use crate::store::RunRecord;

pub fn refuse_offline(is_offline: bool) -> Result<(), Problem> {
    match is_offline {
        true => Err(Problem::new(
            "--offline only plans, and cannot rent anything",
            "add --dry-run, or remove --offline",
        )),
        false => Ok(()),
    }
}

/// The command line fills them in, and a script may forget to.
pub fn refuse_bare_names(env: &Env) -> Result<(), Problem> {
    match env.0.iter().find(|(_, value)| matches!(value, EnvValue::Inherited { .. })) {
        Some((name, _)) => {
            Err(Problem::new(format!("`{name}` has no value"), format!("send `{name}=VALUE`")).at("env"))
        }
        None => Ok(()),
    }
}

impl Control {
    /// With `is_new`, it asks the cloud again what an earlier plan for the fleet has asked.
    pub async fn plan_fleet(
        &self,
        request: &FleetRequest,
        caller: &Caller,
        is_new: bool,
    ) -> Result<FleetPlan> {
        let mut controller = self.read().await;
        let (revision, name) =
            (controller.fleet_after(request, caller)?, fleet_name(&request.fleet, request.origin.as_deref()));
        let rental = controller
            .fleets
            .get(&name)
            .and_then(|fleet| controller.rental_of(fleet))
            .map(|tended| &tended.record);
        let existing =
            controller.fleets.get(&name).filter(|_| rental.is_none_or(|record| record.ending.is_none()));
        let difference = existing.map(|fleet| fleet_difference::between(&fleet.spec, &request.fleet));
        let members = existing.iter().flat_map(|fleet| &fleet.members).map(|member| member.id).collect();
        let mut plan = FleetPlan {
            action: match &difference {
                None => FleetAction::Create,
                Some(lines) if lines.is_empty() => FleetAction::None,
                Some(_) => FleetAction::Update,
            },
            hosts: listed_hosts(&request.fleet).iter().map(|host| host.hostname().to_owned()).collect(),
            difference: difference.unwrap_or_default(),
            busy_with: controller.runs_on(&members).into_iter().map(|(name, _)| name).collect(),
            returns: 0,
            purchase: PurchasePlan::default(),
            name,
        };
        let staying = revision.hosts();
        let Revision::Rented(mut records) = revision else { return Ok(plan) };
        plan.returns = members.difference(&staying).count() as u32;
        let purchase_of = |record: &CloudFleet| record.purchase.as_ref().map(|purchase| purchase.id);
        let is_news = |record: &CloudFleet| {
            rental.is_none_or(|old| {
                old.id() != record.id()
                    || (record.purchase.is_some() && purchase_of(old) != purchase_of(record))
            })
        };
        let Some(record) = records.pop().filter(is_news) else { return Ok(plan) };
        // New nodes are checked with the fleet's `env`, and would be given back if that could not be had.
        if record.purchase.is_some() {
            controller.check_secrets_in(&request.fleet.env, &record.user).await?;
        }
        drop(controller);
        if plan.action == FleetAction::None {
            plan.action = FleetAction::Update;
        }
        plan.purchase = self
            .shopper(record, request.offline, is_new)
            .await
            .plan(request.offline, plan.returns > 0)
            .await
            .map_err(Problem::from)?;
        Ok(plan)
    }

    pub async fn plan_run(&self, record: &RunRecord) -> Result<RunPlan> {
        if record.backend.is_scheduler() {
            if record.submission.offline {
                let fix = "remove it; `fabrun export` shows the job with no call to the cluster";
                return Err(Problem::new(format!("--offline cannot plan on {}", record.backend), fix).into());
            }
            let draft = self
                .draft(
                    record.backend,
                    &record.submission,
                    &record.name,
                    &record.user,
                    Purpose::Plan,
                    &Default::default(),
                )
                .await?;
            return Ok(self.read().await.plan_allocated_run(record, &draft));
        }
        let (mut plan, growth) = self.read().await.plan_run(record).await?;
        let Some(rental) = growth else { return Ok(plan) };
        let (task, is_offline) = (&record.submission.task, record.submission.offline);
        plan.grows = Some(rental.name().to_owned());
        let waits = Retry::capacity_window(&task.profile.retry).is_some();
        match self.shopper(rental, is_offline, true).await.plan(is_offline, false).await {
            Ok(purchase) => plan.purchase = purchase,
            Err(error) if error.kind == ErrorKind::Capacity && waits => {
                plan.waiting = Some(error.message);
            }
            Err(error) => return Err(Problem::from(error).into()),
        }
        Ok(plan)
    }

    pub async fn admit(&self, mut submission: Submission, caller: &Caller) -> Result<RunRecord> {
        let names = super::ownership::secrets_of(&submission.task);
        let is_private =
            |secret: &fabrun_protocol::api::SecretView| !secret.shared && names.contains(&secret.name);
        submission.has_own_secrets = super::ownership::has_credentials(&submission.task)
            || (!names.is_empty() && self.store.secrets().await?.iter().any(is_private));
        self.read().await.admit(submission, caller)
    }

    pub async fn submit(&self, submission: Submission, caller: &Caller) -> Result<Uuid> {
        if self.read().await.knows_run(submission.id).await? {
            return Ok(submission.id);
        }
        if submission.inputs.is_empty()
            && !(submission.task.files.is_empty() && submission.task.repos.is_empty())
        {
            let fix = "send each to /uploads and name it in `inputs`, or use `fabrun apply`";
            return Err(Problem::new("the server cannot fetch `files` or `repos`", fix).at("inputs").into());
        }
        let record = self.admit(submission, caller).await?;
        let draft = match record.backend.is_scheduler() {
            true => Some(
                self.draft(
                    record.backend,
                    &record.submission,
                    &record.name,
                    &record.user,
                    Purpose::Run,
                    &Default::default(),
                )
                .await?,
            ),
            false => None,
        };
        self.change(async |mut controller| controller.submit(record, draft).await).await
    }

    async fn shopper(&self, rental: CloudFleet, is_offline: bool, is_new: bool) -> Provisioner {
        let config = self.read().await.config.clone();
        if is_new && !is_offline {
            self.sessions.close(rental.name());
        }
        let session = if is_offline {
            self.sessions.open(&config, true)
        } else {
            self.sessions.of(rental.name(), &config)
        };
        Provisioner { session, config, rental }
    }

    pub async fn offers(&self, request: OfferRequest) -> Result<OfferList> {
        let session = self.sessions.open(&*self.fresh_config().await?, request.offline);
        let mut wants = Vec::new();
        for name in &request.fleets {
            let controller = self.read().await;
            let record = &controller
                .rental_of(controller.fleet(name)?)
                .ok_or_else(|| {
                    Problem::new(
                        format!("the fleet {name} has SSH hosts, and rents nothing"),
                        "`fabrun fleet` shows them",
                    )
                })?
                .record;
            let selection = record.selection().and(&request.selection)?;
            wants.push(OfferQuery { selection, cluster: record.spec.is_cluster(), is_browsing: false });
        }
        if wants.is_empty() {
            wants.push(OfferQuery {
                selection: request.selection,
                cluster: request.cluster,
                is_browsing: true,
            });
        }
        let mut list = OfferList { offers: Vec::new(), warnings: Vec::new() };
        for want in wants {
            let Survey { mut offers, warnings } = session.survey(&want).await.map_err(Problem::from)?;
            offers.retain(|offer| !list.offers.contains(offer));
            list.offers.extend(offers);
            list.warnings.extend(warnings);
        }
        Ok(list)
    }
}
