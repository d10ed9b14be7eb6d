use anyhow::{Result, ensure};
use axum::Extension;
use axum::Json;
use axum::extract::State;
use fabrun_protocol::api::{
    FleetDeletion, FleetList, FleetPlan, FleetRequest, FleetView, OfferList, OfferRequest, StrayList,
    StrayRemoval,
};
use fabrun_protocol::check::{CheckProgress, CheckReport, CheckRequest, HostChoice};
use fabrun_protocol::cloud::Resource;
use fabrun_spec::Problem;
use schemars::JsonSchema;
use serde::Deserialize;

use super::error::{Reply, finish};
use super::extract::{Path, Payload, Query, page_size};
use super::{Server, Shared};
use crate::access::Caller;
use fabrun_control::fleet::FleetChange;
use fabrun_control::refusal::not_found;

impl Server {
    async fn note_of_fleet(&self, caller: &Caller, action: &str, fleet: &str, detail: String) {
        self.note(crate::store::audit_event(Some(&caller.user), action, fleet, detail)).await;
    }

    /// The fleet's last check report, unless it belongs to an earlier fleet with the same name.
    pub async fn check_report(&self, fleet: &FleetView) -> Result<Option<CheckReport>> {
        Ok(self
            .control
            .store
            .check_report(&fleet.name)
            .await?
            .filter(|own| own.finished_at >= fleet.created_at))
    }
}

fn describe(choice: &HostChoice) -> String {
    let hosts = if choice.hosts.is_empty() {
        "the cordoned hosts".into()
    } else {
        fabrun_fabric::some_of(&choice.hosts)
    };
    choice.reason.as_ref().map_or(hosts.clone(), |reason| format!("{hosts}: {reason}"))
}

#[derive(Deserialize, JsonSchema)]
pub struct ListQuery {
    /// By default, all of them.
    #[schemars(range(min = 1, max = 1000))]
    limit: Option<u32>,
    /// The `next` of the page before.
    cursor: Option<String>,
    /// `false` leaves out the hosts' inventories, which are most of the answer.
    inventory: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct GetQuery {
    /// `false` leaves out the hosts' inventories, which are most of the answer.
    inventory: Option<bool>,
}

fn trim(fleet: &mut FleetView, inventory: Option<bool>) {
    fleet.nodes.iter_mut().filter(|_| inventory == Some(false)).for_each(|host| host.inventory = None);
}

pub async fn list(State(server): Shared, Query(query): Query<ListQuery>) -> Reply<FleetList> {
    let limit = query.limit.map_or(Ok(u32::MAX), |limit| page_size(Some(limit)))?;
    server.control.let_hosts_reconnect().await;
    let mut list =
        server.control.snapshot().fleet_views(query.cursor.as_deref().unwrap_or(""), limit as usize);
    list.fleets.iter_mut().for_each(|fleet| trim(fleet, query.inventory));
    Ok(Json(list))
}

pub async fn get(
    State(server): Shared,
    Path(name): Path<String>,
    Query(query): Query<GetQuery>,
) -> Reply<FleetView> {
    server.control.let_hosts_reconnect().await;
    let mut fleet = server.control.snapshot().fleet_view(&name)?;
    trim(&mut fleet, query.inventory);
    Ok(Json(fleet))
}

pub async fn plan(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Payload(request): Payload<FleetRequest>,
) -> Reply<FleetPlan> {
    Ok(Json(server.control.plan_fleet(&request, &caller, true).await?))
}

pub async fn apply(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Payload(request): Payload<FleetRequest>,
) -> Reply<FleetView> {
    finish(async move {
        let is_path = request.origin.as_ref().is_none_or(|origin| !origin.contains('\0'));
        ensure!(is_path, Problem::new("`origin` is not a path", "remove its NUL character").at("origin"));
        let hosts = request.fleet.ssh_config.as_ref().map(|config| config.hosts.len());
        let detail = hosts.map_or("in a cloud".into(), |hosts| fabrun_fabric::count(hosts, "SSH host"));
        let name = server.control.apply_fleet(request, &caller).await?;
        server.note_of_fleet(&caller, "fleet.applied", &name, detail).await;
        server.control.snapshot().fleet_view(&name)
    })
    .await
}

pub async fn delete(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(deletion): Payload<FleetDeletion>,
) -> Reply<()> {
    server.control.let_hosts_reconnect().await;
    finish(async move {
        let instances = fabrun_fabric::some_of(deletion.instances.iter().map(u32::to_string));
        let action = match (deletion.forget, deletion.instances.is_empty()) {
            (true, _) => "fleet.forgotten",
            (false, true) => "fleet.deleted",
            (false, false) => "fleet.hosts_deleted",
        };
        server.control.change_fleet(&name, FleetChange::Delete(deletion), &caller).await?;
        server.note_of_fleet(&caller, action, &name, instances).await;
        Ok(())
    })
    .await
}

pub async fn cancel(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<()> {
    finish(async move {
        let (fleet, user) = (name.clone(), caller.clone());
        server.control.request(move |step| step.cancel_purchase(&fleet, &user)).await?;
        server.note_of_fleet(&caller, "fleet.purchase_cancelled", &name, String::new()).await;
        Ok(())
    })
    .await
}

pub async fn check(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(request): Payload<CheckRequest>,
) -> Reply<CheckProgress> {
    Ok(Json(server.control.ask_for_check(name, request, caller).await?))
}

pub async fn latest_check(State(server): Shared, Path(name): Path<String>) -> Reply<CheckProgress> {
    Ok(Json(server.control.snapshot().check_progress(&name)?))
}

pub async fn report(State(server): Shared, Path(name): Path<String>) -> Reply<CheckReport> {
    let fleet = server.control.snapshot().fleet_view(&name)?;
    let unchecked =
        || not_found(format!("the fleet {name} has not been checked"), format!("run `fabrun check {name}`"));
    Ok(Json(server.check_report(&fleet).await?.ok_or_else(unchecked)?))
}

pub async fn cancel_check(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<()> {
    Ok(Json(server.control.request(move |step| step.cancel_check(&name, &caller)).await?))
}

pub async fn cordon(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(choice): Payload<HostChoice>,
) -> Reply<()> {
    finish(async move {
        let (detail, fleet, user) = (describe(&choice), name.clone(), caller.clone());
        server.control.request(move |step| step.cordon(&fleet, &choice, &user)).await?;
        server.note_of_fleet(&caller, "fleet.cordoned", &name, detail).await;
        Ok(())
    })
    .await
}

pub async fn uncordon(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(choice): Payload<HostChoice>,
) -> Reply<()> {
    server.control.let_hosts_reconnect().await;
    finish(async move {
        let (detail, fleet, user) = (describe(&choice), name.clone(), caller.clone());
        server.control.request(move |step| step.uncordon(&fleet, &choice, &user)).await?;
        server.note_of_fleet(&caller, "fleet.uncordoned", &name, detail).await;
        Ok(())
    })
    .await
}

pub async fn replace(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(choice): Payload<HostChoice>,
) -> Reply<()> {
    finish(async move {
        let detail = describe(&choice);
        let instances = server.control.snapshot().chosen_instances(&name, &choice)?;
        server
            .control
            .change_fleet(&name, FleetChange::Replace { instances, force: choice.force }, &caller)
            .await?;
        server.note_of_fleet(&caller, "fleet.hosts_replaced", &name, detail).await;
        Ok(())
    })
    .await
}

pub async fn offers(State(server): Shared, Payload(request): Payload<OfferRequest>) -> Reply<OfferList> {
    Ok(Json(server.control.offers(request).await?))
}

pub async fn strays(State(server): Shared) -> Reply<StrayList> {
    Ok(Json(server.control.strays().await?))
}

pub async fn remove_stray(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Payload(removal): Payload<StrayRemoval>,
) -> Reply<Vec<Resource>> {
    finish(async move {
        let (fleet, place) =
            (removal.stray.fleet.clone(), format!("{} {}", removal.stray.backend, removal.stray.region));
        let left = server.control.remove_stray(removal).await?;
        server.note_of_fleet(&caller, "fleet.swept", &fleet, place).await;
        Ok(left)
    })
    .await
}
