//! `fabrun user` and `fabrun token`.

use anyhow::{Result, bail};
use fabrun_protocol::team::{NewToken, TokenList, TokenRequest, TokenView, UserList, UserSettings, UserView};
use fabrun_spec::Problem;
use reqwest::Method;

use crate::arguments::{Format, Token, TokenAction, User, UserAction};
use crate::client::{Client, segment};
use crate::terminal::{self, table};

pub async fn user(client: &Client, User { action, format }: User) -> Result<i32> {
    let list: UserList = client.get("/users").await?;
    let is_known = |name: &str| list.users.iter().any(|user| user.name == name);
    let path = |name: &str| format!("/users/{}", segment(name));
    match action.unwrap_or(UserAction::List) {
        UserAction::List => format.print(&list, || {
            let rows = list.users.iter().map(|user| vec![user.name.clone(), user.role.to_string()]);
            table::render(&["NAME", "ROLE"], rows.collect())
        })?,
        UserAction::Add { name, .. } if is_known(&name) => {
            let fix =
                format!("`fabrun token create {name}` makes a token, and `fabrun user set` changes a role");
            bail!(Problem::new(format!("there is a user `{name}` already"), fix));
        }
        UserAction::Set { name, .. } | UserAction::Delete { name, .. } if !is_known(&name) => {
            bail!(Problem::new(format!("there is no user `{name}`"), "`fabrun user` lists them"));
        }
        UserAction::Add { name, role } => {
            client.call::<UserView>(Method::PUT, &path(&name), &UserSettings { role: role.into() }).await?;
            create_token(client, TokenRequest { user: name, label: None, lifetime_seconds: None }, format)
                .await?;
        }
        UserAction::Set { name, role } => {
            let user: UserView =
                client.call(Method::PUT, &path(&name), &UserSettings { role: role.into() }).await?;
            terminal::say(format_args!("{name} now has the role {}.", user.role));
            if format.is_json() {
                terminal::print_json(&user)?;
            }
        }
        UserAction::Delete { name, yes } => {
            if !terminal::confirm(&format!("Delete the user {name}, and revoke their tokens?"), yes).await? {
                return Ok(crate::FAILURE);
            }
            client.call::<()>(Method::DELETE, &path(&name), &()).await?;
            terminal::say(format_args!("Deleted {name}."));
        }
    }
    Ok(0)
}

async fn create_token(client: &Client, request: TokenRequest, format: Format) -> Result<()> {
    let new: NewToken = client.post("/tokens", &request).await?;
    terminal::say(format_args!("This is the FABRUN_TOKEN of {}. It is not shown again.", request.user));
    format.print(&new, || new.token.clone())
}

pub async fn token(client: &Client, Token { action, format }: Token) -> Result<i32> {
    match action.unwrap_or(TokenAction::List) {
        TokenAction::Create { user, label, ttl } => {
            let lifetime_seconds = ttl.map(|ttl| ttl.0.try_into()).transpose()?;
            create_token(client, TokenRequest { user, label, lifetime_seconds }, format).await?;
        }
        TokenAction::Revoke { id } => {
            client.call::<()>(Method::DELETE, &format!("/tokens/{id}"), &()).await?;
            terminal::say("Revoked.");
        }
        TokenAction::Resume { mut ids, all } => {
            let known = client.get::<TokenList>("/tokens").await?.tokens;
            ids.extend(known.iter().filter(|token| all && token.suspended).map(|token| token.id));
            for id in &ids {
                client.post::<()>(&format!("/tokens/{id}/resume"), &()).await?;
            }
            terminal::say(format_args!("Resumed {}.", fabrun_fabric::count(ids.len(), "token")));
        }
        TokenAction::List if format.is_json() => {
            terminal::print_json(&client.get::<TokenList>("/tokens").await?)?
        }
        TokenAction::List => {
            let row = |TokenView { id, user, label, created_at, expires_at, suspended }| {
                let expiry = expires_at.map(|time| time.strftime("%Y-%m-%d %H:%M UTC").to_string());
                let expiry = if suspended { "suspended".into() } else { expiry.unwrap_or_default() };
                vec![id.to_string(), user, table::ago(created_at), expiry, label.unwrap_or_default()]
            };
            let rows = client.get::<TokenList>("/tokens").await?.tokens.into_iter().map(row);
            terminal::print(table::render(&["ID", "USER", "CREATED", "EXPIRES", "LABEL"], rows.collect()))?;
        }
    }
    Ok(0)
}
