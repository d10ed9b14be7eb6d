//! What changes between two versions of a fleet, without showing keys or the values of `env`.

use std::collections::BTreeSet;

use fabrun_spec::Fleet;
use serde_json::Value;

pub fn between(old: &Fleet, new: &Fleet) -> Vec<String> {
    let (old, new) = (settings(old), settings(new));
    let only_in = |these: &[Setting], others: &[Setting], sign: char| -> Vec<String> {
        let others: BTreeSet<_> = others.iter().map(|(key, value)| (key, value.to_string())).collect();
        let missing = these.iter().filter(|(key, value)| !others.contains(&(key, value.to_string())));
        missing.map(|(key, value)| format!("{sign} {key}: {}", shown(key, value))).collect()
    };
    let mut lines = [only_in(&old, &new, '-'), only_in(&new, &old, '+')].concat();
    if lines.is_empty() && old != new {
        lines.push("+ ssh_config.hosts: in a new order".into());
    }
    lines
}

/// Whether `new` is `old` with some of its SSH hosts left out, or none.
pub fn only_removes_hosts(old: &Fleet, new: &Fleet) -> bool {
    let mut without_hosts = [old.clone(), new.clone()];
    let [old_hosts, new_hosts] = without_hosts.each_mut().map(|fleet| {
        fleet.ssh_config.as_mut().map(|config| std::mem::take(&mut config.hosts)).unwrap_or_default()
    });
    let mut remaining = old_hosts.iter();
    without_hosts[0] == without_hosts[1] && new_hosts.iter().all(|host| remaining.any(|old| old == host))
}

type Setting = (String, Value);

/// Each value under its dotted key; each item of a list is one value.
fn settings(fleet: &Fleet) -> Vec<Setting> {
    fn flatten(key: String, value: Value, into: &mut Vec<Setting>) {
        match value {
            Value::Null => {}
            Value::Array(items) => into.extend(items.into_iter().map(|item| (key.clone(), item))),
            Value::Object(entries) => {
                for (name, value) in entries {
                    flatten(if key.is_empty() { name } else { format!("{key}.{name}") }, value, into);
                }
            }
            value => into.push((key, value)),
        }
    }
    let mut settings = Vec::new();
    flatten(String::new(), serde_json::json!(fleet), &mut settings);
    settings
}

fn shown(key: &str, value: &Value) -> String {
    match value {
        _ if key.starts_with("env.") || key.contains("ssh_key") => "(hidden)".into(),
        Value::String(text) => text.clone(),
        Value::Object(entries) => {
            let set = entries.iter().filter(|(_, value)| !value.is_null());
            let fields: Vec<_> = set.map(|(name, value)| format!("{name}: {}", shown(name, value))).collect();
            format!("{{{}}}", fields.join(", "))
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn changes_are_listed_and_private_values_are_not() {
        let fleet = |token, hosts| {
            serde_json::from_value(json!({"env": {"TOKEN": token}, "ssh_config": {"hosts": hosts}})).unwrap()
        };
        let keyed = json!({"hostname": "c", "ssh_key": {"public": "p", "private": "hunter2"}});
        assert_eq!(
            between(&fleet("old", json!(["a", "b"])), &fleet("new", json!(["a", keyed]))),
            [
                "- env.TOKEN: (hidden)",
                "- ssh_config.hosts: b",
                "+ env.TOKEN: (hidden)",
                "+ ssh_config.hosts: {hostname: c, ssh_key: (hidden)}",
            ]
        );
    }
}
