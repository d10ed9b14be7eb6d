//! `fabrun image sbom` and `fabrun image diff`.

use std::path::Path;

use anyhow::{Context, Result};
use fabrun_doctor::{Image, SCHEMES, printable};
use fabrun_fabric::count;
use fabrun_image::difference::{Change, Summary};
use fabrun_image::packages::{self, Contents};
use fabrun_spec::names_image_file;

use super::Build;
use crate::terminal::{self, style};

async fn read(name: &str) -> Result<(Image, Contents)> {
    let build = names_image_file(name).then(|| Build::of_file(Path::new(name))).transpose()?;
    let name = build.map_or(name.to_owned(), |build| build.tag().to_owned());
    let (scheme, location) =
        name.split_once(':').filter(|(scheme, _)| SCHEMES.contains(scheme)).unwrap_or(("docker", &name));
    // Reading one may start a runtime of its own.
    let image = std::thread::scope(|scope| scope.spawn(|| Image::open(&name, scheme, location, &[])).join());
    let image = image.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    let contents = packages::read(&image).await;
    contents.gaps.iter().for_each(terminal::warn);
    Ok((image, contents))
}

pub async fn sbom(name: &str, output: Option<&Path>) -> Result<()> {
    let (image, contents) = read(name).await?;
    let bill = fabrun_image::sbom::cyclonedx(&contents, &image.stack());
    match output {
        Some(path) => std::fs::write(path, format!("{bill:#}\n"))
            .with_context(|| format!("cannot write {}", path.display())),
        None => terminal::print_json(&bill),
    }
}

pub async fn diff(old: &str, new: &str, is_verbose: bool, is_json: bool) -> Result<()> {
    let summary = async |name: &str| read(name).await.map(|(image, contents)| Summary::of(&image, &contents));
    let difference = summary(old).await?.compare(&summary(new).await?);
    if is_json {
        return terminal::print_json(&difference);
    }
    let others = &difference.other_packages;
    let sections = [
        ("Loaded", &difference.stack[..]),
        ("Variables", &difference.variables),
        ("Packages of the stack", &difference.stack_packages),
        ("Other packages", if is_verbose { others } else { &[] }),
    ];
    let section = |(title, changes): (&str, &[Change])| {
        format!("{}\n{}", style::strong(title), changes.iter().map(change).collect::<Vec<_>>().join("\n"))
    };
    let mut parts: Vec<_> =
        sections.into_iter().filter(|(_, changes)| !changes.is_empty()).map(section).collect();
    if parts.is_empty() {
        parts.push("The fabric's stack is the same.".into());
    }
    if !is_verbose && !others.is_empty() {
        parts.push(format!("{} changed; -v lists them.", count(others.len(), "other package")));
    }
    terminal::print(parts.join("\n\n"))
}

fn change(Change { name, old, new }: &Change) -> String {
    let [name, old, new] =
        [Some(name), old.as_ref(), new.as_ref()].map(|text| printable(text.map_or("none", |text| text)));
    match old.len() + new.len() {
        ..60 => format!("  {name}: {old} -> {new}"),
        _ => format!("  {name}\n    {} {old}\n    {} {new}", style::bad("-"), style::good("+")),
    }
}
