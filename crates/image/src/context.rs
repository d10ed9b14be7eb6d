//! What Docker is sent to build from. Its digest is the image's tag, so an image that has not changed is not built.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Seek};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result};
use fabrun_host::digest;
use fabrun_spec::Problem;
use globset::{GlobBuilder, GlobMatcher};

use crate::recipe::Recipe;

pub(crate) const DOCKERFILE: &str = ".fabrun.Dockerfile";

const CREDENTIALS: [&str; 7] = [".env", ".netrc", ".ssh", ".aws", ".kube", ".git-credentials", ".pypirc"];

pub struct Context {
    pub(crate) archive: File,
    /// `NAME:DIGEST`.
    pub tag: String,
}

impl Context {
    /// `folder` is the image file's.
    pub fn pack(recipe: &Recipe, folder: &Path) -> Result<Self> {
        let mut file = tempfile::tempfile()?;
        let mut archive = tar::Builder::new(BufWriter::new(&file));
        // Times and owners would change the digest and not the image.
        archive.mode(tar::HeaderMode::Deterministic);
        archive.follow_symlinks(false);
        archive.sparse(false);
        let (dockerfile, mut header) = (recipe.dockerfile(), tar::Header::new_gnu());
        header.set_size(dockerfile.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, DOCKERFILE, dockerfile.as_bytes())?;
        for path in paths(recipe, folder)? {
            archive
                .append_path_with_name(folder.join(&path), &path)
                .with_context(|| format!("cannot read {}", folder.join(&path).display()))?;
        }
        archive.into_inner()?.into_inner().map_err(|error| error.into_error())?;
        file.rewind()?;
        let tag = format!("{}:{}", recipe.name(), &digest::of_reader(&file)?[..12]);
        Ok(Self { archive: file, tag })
    }
}

/// In order, from `folder`. The lock is sent even if it is ignored.
fn paths(recipe: &Recipe, folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let plain =
        |path: &Path| path.components().filter(|part| *part != Component::CurDir).collect::<PathBuf>();
    let mut paths = BTreeSet::new();
    if let Some(project) = &recipe.file.project {
        paths.extend(["pyproject.toml", "uv.lock"].map(|name| plain(&Path::new(project).join(name))));
    }
    let refuse = |message: String, fix: &str| Err(Problem::new(message, fix).at("source").into());
    let Some(source) = recipe.source().map(|source| folder.join(plain(source.as_ref()))) else {
        return Ok(paths);
    };
    if !source.symlink_metadata().is_ok_and(|source| source.is_dir()) {
        let fix = "name a folder, from the folder of this file";
        return refuse(format!("{} is not a folder", plain(&source).display()), fix);
    }
    let excluded = docker_ignore(folder)?;
    let real_source = source.canonicalize()?;
    // From the file's own folder, whose ignore files count too, and down only towards the source.
    let wanted = source.clone();
    let walk = fabrun_host::walk::not_ignored(folder, move |entry| {
        (wanted.starts_with(entry.path()) || entry.path().starts_with(&wanted))
            && !fabrun_doctor::is_installed(entry)
    });
    for entry in walk {
        let entry = entry?;
        let path = plain(entry.path().strip_prefix(folder)?);
        let kind = entry.file_type().context("a file has no type")?;
        if is_excluded(&excluded, &path) || !(kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            continue;
        }
        let is_named = |(glob, _): &(GlobMatcher, bool)| glob.is_match(&path);
        if CREDENTIALS.iter().any(|name| entry.file_name() == *name) && !excluded.iter().any(is_named) {
            let path = path.display();
            let fix = format!("list it in .dockerignore; or write `!{path}` there, if it holds none");
            return refuse(format!("{path} may hold a secret, which the image would keep"), &fix);
        }
        let leaves = || entry.path().canonicalize().is_ok_and(|target| !target.starts_with(&real_source));
        if kind.is_symlink() && std::fs::read_link(entry.path())?.is_relative() && leaves() {
            let path = path.display();
            let message =
                format!("{path} links to something outside the source, which would not be in the image");
            return refuse(message, "copy it in, or list the link in .dockerignore");
        }
        paths.insert(path);
    }
    paths.remove(Path::new(""));
    Ok(paths)
}

/// Each pattern, and whether it leaves out or brings back. Unlike Git's, they all start at the folder.
fn docker_ignore(folder: &Path) -> Result<Vec<(GlobMatcher, bool)>> {
    let text = std::fs::read_to_string(folder.join(".dockerignore")).unwrap_or_default();
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let pattern = |line: &str| {
        let parts = line.trim_start_matches('!').trim().split('/');
        let parts: Vec<_> = parts.filter(|part| !matches!(*part, "" | ".")).collect();
        let glob =
            GlobBuilder::new(&parts.join("/")).literal_separator(true).build().context("in .dockerignore")?;
        Ok((glob.compile_matcher(), !line.starts_with('!')))
    };
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(pattern).collect()
}

/// The last pattern that fits the path, or a folder above it, decides.
fn is_excluded(patterns: &[(GlobMatcher, bool)], path: &Path) -> bool {
    let fits = |glob: &GlobMatcher| path.ancestors().any(|part| part != Path::new("") && glob.is_match(part));
    patterns.iter().rfind(|(glob, _)| fits(glob)).is_some_and(|(_, leaves_out)| *leaves_out)
}
