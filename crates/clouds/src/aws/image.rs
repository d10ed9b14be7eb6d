//! The machine image to boot.

use fabrun_protocol::cloud::Machine;
use fabrun_spec::{Arch, AwsConfig};
use serde_json::json;

use super::model;
use super::query::{Ec2, filters};
use crate::{CloudError, Result};

const DEEP_LEARNING_OWNER: &str = "898082745236";
const CANONICAL: &str = "099720109477";

#[derive(Debug)]
pub struct Search {
    owners: Vec<String>,
    name: String,
    arch: &'static str,
    pub user: String,
}

pub struct Image {
    pub id: String,
    pub root_device: String,
    pub size_gb: u32,
}

impl Search {
    pub fn new(config: &AwsConfig, machine: &Machine) -> Self {
        let (has_gpus, is_arm) = (machine.gpu.is_some(), machine.arch == Arch::Arm);
        let arch = if is_arm { "arm64" } else { "x86_64" };
        if let Some(images) = &config.os_images
            && let Some(custom) = if has_gpus { &images.nvidia } else { &images.cpu }
        {
            let owners = vec![custom.owner.clone().unwrap_or_else(|| "self".into())];
            return Self { owners, name: custom.name.clone(), arch, user: custom.user.clone() };
        }
        let (owners, name) = if has_gpus {
            // The release is fixed, since the boot script needs packages for its kernel and driver.
            // In opt-in regions another of Amazon's accounts owns the image.
            let variant = if is_arm { "ARM64 " } else { "" };
            let name = format!("Deep Learning {variant}Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *");
            (vec![DEEP_LEARNING_OWNER.into(), "amazon".into()], name)
        } else {
            (vec![CANONICAL.into()], "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-*-server-*".into())
        };
        Self { owners, name, arch, user: "ubuntu".into() }
    }

    pub async fn newest(&self, ec2: &Ec2<'_>) -> Result<Image> {
        let wanted = [("name", self.name.as_str()), ("architecture", self.arch), ("state", "available")];
        let mut input = filters(&wanted.map(|(name, value)| (name, json!([value]))));
        input["Owner"] = json!(self.owners);
        let images = ec2.describe::<model::Image>(input).await?;
        let image = images.iter().max_by_key(|image| &image.creation_date).and_then(|image| {
            let root =
                image.block_device_mapping.iter().find(|disk| disk.device_name == image.root_device_name);
            let size_gb = root.and_then(|disk| disk.ebs.as_ref()?.volume_size).unwrap_or(0);
            Some(Image { id: image.image_id.clone(), root_device: image.root_device_name.clone()?, size_gb })
        });
        image.ok_or_else(|| {
            let (region, owners) = (ec2.region, self.owners.join(" or "));
            let message = format!("{region} has no {} image `{}` of {owners}", self.arch, self.name);
            CloudError::setup(message, "set `os_images` in config.yml to one that it has")
        })
    }
}
