//! Names for runs and fleets whose files give none.

use fabrun_host::digest;
use fabrun_spec::{Fleet, listed_host};

const ADJECTIVES: [&str; 16] = [
    "amber", "brisk", "calm", "deft", "eager", "fair", "glad", "hardy", "keen", "lucid", "mild", "nimble",
    "proud", "quiet", "swift", "vivid",
];
const NOUNS: [&str; 16] = [
    "canvas", "cotton", "denim", "felt", "flax", "gauze", "hemp", "jute", "lace", "linen", "loom", "satin",
    "silk", "tweed", "twill", "wool",
];

pub fn random_run_name() -> String {
    let [adjective, noun, high, low, ..] = uuid::Uuid::new_v4().into_bytes();
    let number = u16::from_be_bytes([high, low]) % 1000;
    format!("{}-{}-{number}", ADJECTIVES[usize::from(adjective % 16)], NOUNS[usize::from(noun % 16)])
}

/// A nameless fleet is named after the path of its file, or with no file after its hosts or machines,
/// so that applying it again finds the same fleet.
pub fn fleet_name(fleet: &Fleet, origin: Option<&str>) -> String {
    fleet.name.clone().unwrap_or_else(|| {
        let identity = match (origin, &fleet.ssh_config) {
            (Some(origin), _) => origin.to_owned(),
            (None, Some(config)) => {
                Vec::from_iter(listed_host::hosts(config).iter().map(|host| host.account())).join("\n")
            }
            (None, None) => {
                let Fleet { backends, regions, availability_zones, instance_types, resources, .. } = fleet;
                let sizes = resources.as_ref().map(ToString::to_string);
                serde_json::json!((backends, regions, availability_zones, instance_types, sizes)).to_string()
            }
        };
        format!("fleet-{}", &digest::of_bytes(identity.as_bytes())[..8])
    })
}
