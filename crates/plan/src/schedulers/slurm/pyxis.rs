//! The options with which `srun` starts its tasks in an image.

use fabrun_spec::{Mount, Problem, Task};

use crate::schedulers::{driver_variables, gpus};

/// As a directive, this is for `srun` and not for `sbatch`.
pub(super) const AS_ONESELF: &str = "--no-container-remap-root";

pub(super) fn wants_root(task: &Task) -> bool {
    matches!(task.user.as_deref(), Some("root" | "0" | "root:root" | "0:0"))
}

/// Pyxis wants `#` between the registry and the name. A squashfs file's path is passed as it is.
pub fn image_uri(image: &str) -> String {
    let is_registry = |first: &str| first.contains(['.', ':']) || first == "localhost";
    match image.split_once('/') {
        _ if image.starts_with(['/', '.']) || image.contains('#') || image.contains("://") => {
            image.to_owned()
        }
        // That name is only Docker Hub's web site, and enroot knows its registry.
        Some(("docker.io" | "index.docker.io", name)) => name.to_owned(),
        Some((registry, name)) if is_registry(registry) => format!("{registry}#{name}"),
        _ => image.to_owned(),
    }
}

fn mount(source: &str, target: &str) -> Result<String, Problem> {
    // Pyxis splits the list, and enroot passes each line through a shell and splits it at spaces.
    let is_special = |letter: char| ",:$`\"\\".contains(letter) || letter.is_whitespace();
    if source.contains(is_special) || target.contains(is_special) {
        let fix = "use paths with no space, and none of , : $ ` \" \\";
        return Err(Problem::new(format!("Pyxis cannot mount {source:?} on {target:?}"), fix));
    }
    Ok(format!("{source}:{target}"))
}

/// What `srun` needs in its environment, for enroot to mount the driver or to leave it out.
pub fn variables(task: &Task) -> Vec<(&'static str, &str)> {
    // Slurm's control group or its CUDA_VISIBLE_DEVICES then keeps the job to its own.
    let devices = (gpus(task) > 0).then_some(("NVIDIA_VISIBLE_DEVICES", "all"));
    devices.into_iter().chain(driver_variables(task)).filter(|_| task.image.is_some()).collect()
}

/// Empty without an image. `own_folder` is mounted at its own path, and the variables in `names` win over the image's.
pub fn options(task: &Task, own_folder: Option<&str>, names: &[&str]) -> Result<Vec<String>, Problem> {
    let Some(image) = &task.image else { return Ok(Vec::new()) };
    let mut mounts = Vec::from_iter(own_folder.map(|folder| mount(folder, folder)).transpose()?);
    for (index, volume) in task.volumes.iter().enumerate() {
        if let Mount::Instance { instance_path, path, optional: false } = volume {
            mounts
                .push(mount(instance_path, path).map_err(|problem| problem.at(format!("volumes.{index}")))?);
        }
    }
    let mut options = vec![format!("--container-image={}", image_uri(image))];
    options.extend((!mounts.is_empty()).then(|| format!("--container-mounts={}", mounts.join(","))));
    let own = variables(task).into_iter().map(|(name, _)| name).filter(|name| !names.contains(name));
    options
        .push(format!("--container-env={}", names.iter().copied().chain(own).collect::<Vec<_>>().join(",")));
    // As under Docker, the job is root in its own copy of the image, and sees no home folder of the host.
    options.extend(
        ["--container-writable", "--no-container-mount-home", "--no-container-entrypoint"].map(String::from),
    );
    let is_oneself =
        task.slurm.iter().flat_map(|options| &options.directives).any(|directive| directive == AS_ONESELF);
    options.push(if is_oneself { AS_ONESELF } else { "--container-remap-root" }.into());
    Ok(options)
}
