//! Whose secrets a run may use, and what a new user does not inherit.

use std::collections::BTreeMap;

use anyhow::Result;
use fabrun_protocol::api::SecretView;
use fabrun_spec::{Env, Problem, Task, interpolate};

use super::Controller;
use super::fleets::Fleet;

fn names_in(env: &Env) -> impl Iterator<Item = String> {
    env.templates().flat_map(|(_, text)| interpolate::secrets_in(text))
}

pub fn secrets_of(task: &Task) -> Vec<String> {
    let auth = task.registry_auth.iter().flat_map(|auth| [&auth.username, &auth.password]);
    names_in(&task.env).chain(auth.flat_map(|text| interpolate::secrets_in(text))).collect()
}

/// Whether it brings one that is not among the server's secrets.
pub fn has_credentials(task: &Task) -> bool {
    let is_own = |text: &str| interpolate::secrets_in(text).into_iter().next().is_none();
    let mut values =
        task.env.templates().filter_map(|(name, text)| fabrun_plan::credentials::in_variable(name, text));
    values.any(is_own) || task.registry_auth.iter().any(|auth| is_own(&auth.password))
}

fn check_use(secret: &SecretView, user: &str) -> Result<(), Problem> {
    let SecretView { name, user: owner, shared, .. } = secret;
    (*shared || owner == user).then_some(()).ok_or_else(|| {
        Problem::new(
            format!("the secret {name} belongs to {owner}, and is not shared with {user}"),
            format!("its owner can run `fabrun secret set --shared {name}`, or set one of your own under another name"),
        )
    })
}

impl Controller {
    /// The outer error is the database's, and the inner one the user's. One in a fleet's `env` must be open to
    /// the fleet's owner too, or they could draw it out of the runs of others.
    pub(super) async fn secrets_for(
        &self,
        task: &Task,
        user: &str,
        fleet: Option<&Fleet>,
    ) -> Result<Result<BTreeMap<String, String>, Problem>> {
        let of_fleet =
            fleet.iter().flat_map(|fleet| names_in(&fleet.spec.env).map(|name| (name, fleet.user.as_str())));
        let mut uses: Vec<_> =
            of_fleet.flat_map(|(name, owner)| [(name.clone(), owner), (name, user)]).collect();
        uses.extend(secrets_of(task).into_iter().map(|name| (name, user)));
        if uses.is_empty() {
            return Ok(Ok(BTreeMap::new()));
        }
        let (known, mut values) = (self.store.secrets().await?, self.store.secret_values().await?);
        values.retain(|name, _| known.iter().any(|secret| secret.name == *name));
        let check = |(name, user): &(String, &str)| {
            known.iter().filter(|secret| secret.name == *name).try_for_each(|secret| check_use(secret, user))
        };
        Ok(uses.iter().try_for_each(check).map(|()| values))
    }

    pub(super) async fn check_secrets_in(&self, env: &Env, user: &str) -> Result<()> {
        let known = self.store.secrets().await?;
        for name in names_in(env) {
            let missing = || {
                Problem::new(
                    format!("there is no secret `{name}`"),
                    format!("run `fabrun secret set {name}`"),
                )
            };
            let secret = known.iter().find(|secret| secret.name == name);
            secret
                .ok_or_else(missing)
                .and_then(|secret| check_use(secret, user))
                .map_err(|problem| problem.at("env"))?;
        }
        Ok(())
    }

    /// Moves all that is owned under `name` to one that no user can have.
    pub async fn disown(&mut self, name: &str) -> Result<()> {
        let former = format!("{name} (deleted)");
        let rentals = self.rentals.values().map(|tended| &tended.record).filter(|record| record.user == name);
        let renamed = rentals
            .map(|record| crate::rental::CloudFleet { user: former.clone(), ..record.clone() })
            .collect();
        self.store_rentals(renamed).await?;
        self.store.rename_owner(name, &former).await?;
        let owners = self.fleets.values_mut().map(|fleet| &mut fleet.user);
        let owners = owners.chain(self.runs.values_mut().map(|run| &mut run.record.user));
        owners.filter(|owner| *owner == name).for_each(|owner| owner.clone_from(&former));
        self.unsettled_runs.extend(self.runs.keys());
        self.settle().await;
        Ok(())
    }
}
