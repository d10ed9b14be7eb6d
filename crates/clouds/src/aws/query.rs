//! The Query protocol of EC2 and STS: a form goes out, and XML comes back.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::client::Client;
use super::model::Listed;
use crate::{Result, http};

/// EC2 in one region. Parameters are JSON with the names that they have on the wire.
pub struct Ec2<'a> {
    pub client: &'a Client,
    pub region: &'a str,
}

impl Ec2<'_> {
    pub async fn call<T: DeserializeOwned>(&self, action: &str, input: Value) -> Result<T> {
        parse("ec2", action, &self.client.send("ec2", self.region, action, &input).await?)
    }

    /// For an action whose result is not needed.
    pub async fn execute(&self, action: &str, input: Value) -> Result<()> {
        self.call::<IgnoredAny>(action, input).await.map(drop)
    }

    /// The items of all pages.
    pub async fn describe<T: Listed>(&self, mut input: Value) -> Result<Vec<T>> {
        let mut all = Vec::new();
        loop {
            let (items, token) = T::split(self.call(T::ACTION, input.clone()).await?);
            all.extend(items);
            match token.filter(|token| !token.is_empty() && input["NextToken"] != *token) {
                Some(token) => input["NextToken"] = token.into(),
                None => return Ok(all),
            }
        }
    }
}

/// The parameters of a description that is limited to what matches all of these filters.
pub fn filters(filters: &[(&str, Value)]) -> Value {
    json!({"Filter": Value::from_iter(filters.iter().map(|(name, values)| json!({"Name": name, "Value": values})))})
}

/// `{"A": [{"B": 1}], "C": null}` becomes `A.1.B=1`.
pub fn form(service: &str, action: &str, input: &Value) -> Vec<(String, String)> {
    fn flatten(path: &str, value: &Value, form: &mut Vec<(String, String)>) {
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                fields.iter().for_each(|(name, field)| flatten(&format!("{path}.{name}"), field, form))
            }
            Value::Array(items) => {
                (1..).zip(items).for_each(|(number, item)| flatten(&format!("{path}.{number}"), item, form))
            }
            Value::String(text) => form.push((path[1..].to_owned(), text.clone())),
            _ => form.push((path[1..].to_owned(), value.to_string())),
        }
    }
    let version = if service == "sts" { "2011-06-15" } else { "2016-11-15" };
    let mut form = vec![("Action".into(), action.into()), ("Version".into(), version.into())];
    flatten("", input, &mut form);
    form
}

pub fn parse<T: DeserializeOwned>(service: &str, action: &str, xml: &str) -> Result<T> {
    let unreadable = |why: String| {
        http::unanswered("AWS", &format!("{service}:{action}"), format!("the response cannot be read: {why}"))
    };
    // Serde ignores the root's name, and would take a proxy's page for a result with no fields.
    if !xml.contains(&format!("<{action}Response")) {
        return Err(unreadable(format!("it is no {action}Response")));
    }
    quick_xml::de::from_str(xml).map_err(|error| unreadable(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::super::model::Reservation;
    use super::*;
    use crate::ErrorKind;

    fn instances(xml: &str) -> Result<usize> {
        let (reservations, _) = Reservation::split(parse("ec2", Reservation::ACTION, xml)?);
        Ok(reservations.iter().map(|reservation| reservation.instances_set.item.len()).sum())
    }

    #[test]
    fn a_damaged_listing_never_reads_as_no_instances() {
        let response = |body: &str| {
            format!(
                "<?xml version=\"1.0\"?>\n<DescribeInstancesResponse xmlns=\"x\">\n {body}\n</DescribeInstancesResponse>"
            )
        };
        for empty in ["<reservationSet/>", "<reservationSet>\n </reservationSet>"] {
            assert_eq!(instances(&response(empty)), Ok(0));
        }
        let whole = response(
            "<reservationSet>\n <item><instancesSet>\n <item><instanceId>i-1</instanceId><tagSet>\n </tagSet><reason/>\
             <instanceState><name>running</name></instanceState></item>\n </instancesSet></item>\n </reservationSet>",
        );
        assert_eq!(instances(&whole), Ok(1));
        let names =
            ["DescribeInstances", "reservationSet", "item", "instancesSet", "instanceId", "instanceState"];
        let truncated = (0..whole.len()).map(|length| whole[..length].to_owned());
        for damaged in truncated.chain(names.map(|name| whole.replace(name, "other"))) {
            assert_eq!(
                instances(&damaged).map_err(|error| error.kind),
                Err(ErrorKind::Unanswered),
                "{damaged}"
            );
        }
    }
}
