//! The script that makes a new instance a node.

use fabrun_protocol::cloud::Machine;
use fabrun_protocol::node::{
    APERTURES, BOOT_STATUS, COS_DRIVER, CUDA_RUNTIME, HostPlugin, LIMITS, RXDM_STATE, TCPX_SOCKETS,
    deadline_seconds,
};
use fabrun_spec::{Arch, FileSystem, FileSystemKind, Fleet, Problem, Runtime, SCRATCH};

use crate::{Request, Site, catalogue};

/// EC2's limit on user data.
const MAX_BYTES: usize = 16 * 1024;
const SCRIPT: &str = include_str!("boot.sh");
const DELETE_SELF: &str = include_str!("delete_self.sh");
const GPUDIRECT_STEPS: &str = include_str!("gpudirect.sh");
/// Where a mount point can be made on Container-Optimized OS.
const WRITABLE_ON_COS: [&str; 3] = ["/mnt/", "/home/", "/var/"];

pub struct Boot<'a> {
    pub fleet: &'a Fleet,
    pub request: &'a Request,
    pub site: &'a Site,
    pub public_key: &'a str,
    /// After how long a node that no server has reached ends itself.
    pub unclaimed_seconds: u64,
}

impl Boot<'_> {
    pub fn script(&self) -> Result<String, Problem> {
        let (fleet, offer) = (self.fleet, &self.request.offer);
        let machine = &offer.machine;
        let flag = |is_set: bool| if is_set { "yes".to_owned() } else { String::new() };
        let plugin = machine.fabric.and_then(HostPlugin::of_rented);
        let gpudirect = machine.fabric.filter(|fabric| !fabric.is_rdma());
        let deadline = self.request.deadline.map(|millis| deadline_seconds(millis).to_string());
        let settings = [
            ("cloud", offer.backend.to_string()),
            ("user", self.site.user.clone()),
            ("public_key", self.public_key.to_owned()),
            ("status_file", BOOT_STATUS.to_owned()),
            ("limits_file", LIMITS.to_owned()),
            ("deadline", deadline.unwrap_or_default()),
            ("unclaimed_seconds", self.unclaimed_seconds.to_string()),
            ("gpus", machine.gpu_count().to_string()),
            ("rdma_devices", if gpudirect.is_some() { 0 } else { machine.rdma_interfaces }.to_string()),
            ("has_nvswitch", flag(has_nvswitch(machine))),
            ("needs_docker", flag(fleet.runtime != Some(Runtime::Process))),
            ("scratch", if machine.scratch_gb > 0 { SCRATCH.to_owned() } else { String::new() }),
            ("plugin", plugin.map_or("", HostPlugin::folder).to_owned()),
            ("plugin_variables", plugin.map(HostPlugin::variables_file).unwrap_or_default()),
            ("gpudirect", gpudirect.map(|fabric| fabric.to_string().to_lowercase()).unwrap_or_default()),
            ("lacks_imex", flag(plugin == Some(HostPlugin::Gib) && machine.arch == Arch::Arm)),
        ];
        let mut head = String::new();
        for (name, value) in settings {
            head += &format!("{name}={}\n", quote(&value, "type")?);
        }
        let mounts = fleet.mounts.iter().flatten().flat_map(mount_words).collect();
        for (name, words) in [("mounts", mounts), ("setup", fleet.setup.clone().unwrap_or_default())] {
            let words: Vec<_> = words.iter().map(|word| quote(word, name)).collect::<Result<_, _>>()?;
            head += &format!("{name}=({})\n", words.join(" "));
        }
        // GCP takes far more than EC2, so these steps take none of the room for `setup`.
        let mut steps = if gpudirect.is_some() { self.gpudirect_steps()? } else { String::new() };
        steps.extend(self.site.deletes_itself.then(|| shorten(DELETE_SELF)));
        let script = format!("#!/bin/bash\n{head}{steps}{}", shorten(SCRIPT));
        if let excess @ 1.. = script.len().saturating_sub(MAX_BYTES + steps.len()) {
            let message = format!("`setup` and `mounts` are {excess} bytes too long for a boot script");
            let fix = "have `setup` run a script from a mount, or download one";
            return Err(Problem::new(message, fix).at("setup"));
        }
        Ok(script)
    }

    fn gpudirect_steps(&self) -> Result<String, Problem> {
        let machine = &self.request.offer.machine;
        let system = format!("a cluster of {} runs Container-Optimized OS", machine.instance_type);
        for (index, mount) in self.fleet.mounts.iter().flatten().enumerate() {
            let (path, key) = (mount.mount_point(), format!("mounts.{index}"));
            if mount.kind() == FileSystemKind::Lustre {
                let message = format!("{system}, for which fabrun has no Lustre client");
                return Err(Problem::new(message, "use Filestore or NFS").at(key));
            } else if !WRITABLE_ON_COS.iter().any(|folder| path.starts_with(folder)) {
                let message = format!("{system}, where {path} is read-only");
                return Err(Problem::new(message, "use a path under /mnt").at(key));
            }
        }
        Ok(format!(
            "gpu_nics={} driver={COS_DRIVER} rxdm_state={RXDM_STATE} tcpx_sockets={TCPX_SOCKETS} \
             apertures={APERTURES} cuda_runtime={CUDA_RUNTIME}\n{}",
            machine.rdma_interfaces,
            shorten(GPUDIRECT_STEPS)
        ))
    }
}

/// Comments and indentation would take a third of the room.
fn shorten(script: &str) -> String {
    let lines = script.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn quote(text: &str, key: &str) -> Result<String, Problem> {
    let problem = |_| Problem::new(format!("`{key}` holds a NUL character"), "remove it").at(key);
    shlex::try_quote(text).map(Into::into).map_err(problem)
}

fn has_nvswitch(machine: &Machine) -> bool {
    let is_switched = |model: &str| catalogue::GPUS.iter().any(|gpu| gpu.model == model && gpu.has_nvswitch);
    machine.gpu.as_ref().is_some_and(|gpu| gpu.count >= 8 && is_switched(&gpu.model))
}

/// The type, source, path and options.
fn mount_words(mount: &FileSystem) -> [String; 4] {
    let (kind, usual) = match mount.kind() {
        FileSystemKind::Lustre => ("lustre", "relatime,flock"),
        FileSystemKind::Efs => {
            ("nfs4", "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport,retry=0")
        }
        // boot.sh does the retrying, so that a wrong address is reported in time.
        FileSystemKind::Filestore | FileSystemKind::Nfs => ("nfs", "hard,timeo=600,retry=0"),
    };
    [kind.into(), mount.source.clone(), mount.mount_point(), mount.options.as_deref().unwrap_or(usual).into()]
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use fabrun_spec::Backend;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{from_value, json};

    use super::*;

    fn script(setup: Vec<String>) -> Result<String, Problem> {
        let machine = &catalogue::machines(Backend::Aws).next().unwrap().machine;
        let mut offer = json!(machine);
        let terms = json!({"backend": "aws", "region": "r", "market": "spot", "has_on_demand": true});
        offer.as_object_mut().unwrap().extend(terms.as_object().unwrap().clone());
        let owner = json!({"server": uuid::Uuid::nil(), "fleet_id": uuid::Uuid::nil(), "fleet": "f"});
        let request =
            json!({"owner": owner, "offer": offer, "count": 1, "cluster": false, "disk_gb": 1, "tags": {}});
        let fleet = &Fleet { setup: Some(setup), ..Fleet::default() };
        let request = &from_value(request).unwrap();
        Boot { fleet, request, site: &Site::default(), public_key: "k", unclaimed_seconds: 1 }.script()
    }

    proptest! {
        #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

        #[test]
        fn setup_commands_stay_text(commands in prop::collection::vec("[ -~\n\té]{0,30}", 1..4)) {
            let script = script(commands.clone()).unwrap();
            let head = &script[..script.rfind("\nset -uo pipefail\n").unwrap()];
            let output = Command::new("bash").arg("-c").arg(format!("{head}\nprintf '%s\\0' \"${{setup[@]}}\"")).output().unwrap();
            prop_assert_eq!(String::from_utf8(output.stdout).unwrap(), commands.join("\0") + "\0");
        }
    }

    #[test]
    fn a_node_deletes_itself_unless_its_disk_holds_results() {
        let folder = tempfile::tempdir().unwrap();
        let curl = r#"curl() { case $* in
            *DELETE*) echo "${@: -1} $(cat)" ;;
            *token) echo '{"access_token": "t.1", "token_type": "Bearer"}' ;;
            *zone) echo projects/1/zones/z ;;
            *name) echo node ;;
        esac; }"#;
        let after = |first: &str| {
            let script = format!("{curl}\n{}{first}; delete_self .", shorten(DELETE_SELF));
            let output = Command::new("bash").args(["-c", &script]).current_dir(&folder).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        let deletion = "https://compute.googleapis.com/compute/v1/projects/1/zones/z/instances/node Authorization: Bearer t.1\n";
        assert_eq!(after("mkdir -p work/job/run"), deletion);
        assert!(!after("touch has-results").contains("https:"));
        assert!(!after("mv has-results work/job/run/model.pt").contains("https:"));
    }

    #[test]
    fn the_script_leaves_room_for_setup_and_refuses_too_much() {
        assert!(script(vec!["x".repeat(8 * 1024)]).is_ok());
        assert_eq!(script(vec!["x".repeat(16 * 1024)]).unwrap_err().key.as_deref(), Some("setup"));
    }
}
