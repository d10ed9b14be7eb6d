//! `fabrun event`.

use anyhow::Result;
use fabrun_protocol::team::{EventList, EventView};

use crate::arguments::Event;
use crate::client::Client;
use crate::terminal::table;

const PAGE: usize = 1000;

pub async fn run(client: &Client, Event { last, watch, format, .. }: Event) -> Result<i32> {
    super::show(watch, async || {
        let (mut events, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(rest) = cursor.filter(|_| events.len() < last as usize) {
            let limit = PAGE.min(last as usize - events.len());
            let page: EventList = client.get(&format!("/events?limit={limit}{rest}")).await?;
            events.extend(page.events);
            cursor = page.next.map(|next| format!("&cursor={next}"));
        }
        if format.is_json() {
            return Ok(serde_json::to_string_pretty(&EventList { events, next: None })?);
        }
        // Other users have written some of this, and it must not command the terminal or pass for another row.
        let plain = |text: String| text.replace(char::is_control, " ");
        let row = |EventView { at, user, action, subject, detail, .. }| {
            let when = at.strftime("%Y-%m-%d %H:%M:%S").to_string();
            vec![when, user.unwrap_or("-".into()), action, plain(subject), plain(detail)]
        };
        let rows = events.into_iter().rev().map(row);
        Ok(table::render(&["WHEN (UTC)", "WHO", "WHAT", "TO", "DETAIL"], rows.collect()))
    })
    .await
}
