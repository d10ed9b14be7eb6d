//! `fabrun image`.

mod build;
mod contents;

use anyhow::Result;
pub use build::Build;
use fabrun_image::docker;
use serde_json::json;

use self::build::open;
use super::doctor::ignored_rules;
use crate::arguments::Image;
use crate::terminal;

pub async fn run(action: Image) -> Result<i32> {
    match action {
        Image::Dockerfile(file) => terminal::print(open(&file)?.0.dockerfile().trim_end())?,
        Image::Build { file, push, tag, ignore, format } => {
            let build = Build::prepare(&file)?;
            if push && tag.is_empty() {
                build.check_pushable()?;
            }
            let was_built = build.ensure_local(&ignored_rules(&ignore)?)?;
            tag.iter().try_for_each(|name| docker::tag(build.tag(), name))?;
            if push {
                let pushable = build.check_pushable().is_ok().then(|| build.tag());
                let mut names = pushable.into_iter().chain(tag.iter().map(String::as_str));
                names.try_for_each(docker::push)?;
            }
            let json = json!({ "image": build.tag(), "built": was_built, "pushed": push });
            format.print(&json, || build.tag().to_owned())?
        }
        Image::Sbom { image, output, .. } => contents::sbom(&image, output.as_deref()).await?,
        Image::Diff { old, new, verbose, format } => {
            contents::diff(&old, &new, verbose, format.is_json()).await?
        }
    }
    Ok(0)
}
