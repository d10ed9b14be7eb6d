//! The files that a job sees, and which of them are files of the project.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::image::Image;
use crate::project::{self, Project};
use crate::source::SourceFile;
use crate::text::{PROJECT, Text, is_unknown};

#[derive(Default)]
pub struct Disk<'a> {
    project: Option<Arc<Project>>,
    /// Where the audited file is.
    beside: Option<PathBuf>,
    /// A job's path, and the file or folder of this machine that is there.
    mounts: Vec<(String, PathBuf)>,
    /// Paths under which there is nothing but what is mounted.
    closed: Vec<String>,
    /// What the job or its manifest has written. The content may be unknown.
    written: HashMap<String, Text>,
    pub image: Option<&'a Image>,
    /// Set once something has run that may have made any file.
    pub may_have_more: bool,
    /// A task has only what it sends, at the paths that it sends it to.
    pub is_exact: bool,
}

pub enum Lookup {
    Found(Text),
    Unknown,
    Missing(Absence),
}

pub struct Absence {
    /// False where an image may hold it.
    pub is_certain: bool,
    /// A file of the project that may be the one that was meant.
    pub meant: Option<String>,
    /// The project has it, and the task does not send it.
    pub is_unsent: bool,
}

/// `path` as seen from `folder`, with `.` and `..` removed.
pub fn absolute(folder: Option<&str>, path: &str) -> Option<String> {
    let start = if path.starts_with('/') { "" } else { folder? };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." if parts.last() == Some(&&PROJECT[1..]) => return None,
            ".." => drop(parts.pop()),
            _ if part.contains(is_unknown) || part.starts_with('~') => return None,
            _ => parts.push(part),
        }
    }
    Some(format!("/{}", parts.join("/")))
}

/// The rest of `path`, if it is `folder` or is in it.
pub fn within<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder.trim_end_matches('/'))?;
    rest.strip_prefix('/').or(rest.is_empty().then_some(rest))
}

impl Disk<'_> {
    pub fn beside(file: &SourceFile, project: Option<Arc<Project>>) -> Self {
        let beside = file.path.as_deref().and_then(Path::parent).map(Path::to_owned);
        Self { project, beside, ..Self::default() }
    }

    pub fn local_folder(&self) -> Option<&Path> {
        self.beside.as_deref()
    }

    /// For a script that runs where it stands. Gives the folder that it starts in.
    pub fn mount_project(&mut self) -> Option<String> {
        let root = self.project.as_ref()?.root.clone();
        let folder = absolute(Some(PROJECT), self.beside.as_ref()?.strip_prefix(&root).ok()?.to_str()?);
        self.mount(PROJECT, root);
        self.close(PROJECT);
        folder
    }

    pub fn mount(&mut self, path: &str, local: PathBuf) {
        self.mounts.push((path.to_owned(), local));
    }

    /// Makes `source`, which is a job's path, appear at `path` too.
    pub fn bind(&mut self, source: &str, path: &str) {
        let local = self.local_paths(source).find(|local| local.exists());
        if let Some(local) = local {
            self.mount(path, local);
            self.close(path);
        }
    }

    pub fn close(&mut self, path: &str) {
        self.closed.push(path.to_owned());
    }

    pub fn write(&mut self, folder: Option<&str>, path: &str, content: Text) {
        self.written.insert(absolute(folder, path).unwrap_or_else(|| path.to_owned()), content);
    }

    pub fn written(&self, folder: Option<&str>, path: &str) -> Option<&Text> {
        self.written.get(absolute(folder, path).as_deref().unwrap_or(path))
    }

    fn local_paths(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().rev().filter_map(move |(at, local)| {
            within(path, at).map(|rest| if rest.is_empty() { local.clone() } else { local.join(rest) })
        })
    }

    /// The path that a job knows a file of this machine by.
    pub fn job_path(&self, local: &Path) -> Option<String> {
        let mut mounts = self.mounts.iter();
        mounts.find_map(|(at, folder)| absolute(Some(at), local.strip_prefix(folder).ok()?.to_str()?))
    }

    pub fn find(&self, folder: Option<&str>, written: &Text) -> Lookup {
        let (name, path) = (written.file_name(), absolute(folder, written));
        if let Some(content) = self.written(folder, written) {
            return Lookup::Found(content.clone());
        }
        if name.contains(is_unknown) || name.contains(['*', '?', '{']) {
            return Lookup::Unknown;
        }
        let local_paths = || path.iter().flat_map(|path| self.local_paths(path));
        if let Some(local) = local_paths().find(|local| local.exists()) {
            return read(&local);
        }
        if let Some(script) = self.image.zip(path.as_deref()).and_then(|(image, path)| image.script(path)) {
            return Lookup::Found(Text::of_file(&script));
        }
        let (Some(project), Some(beside)) = (&self.project, &self.beside) else { return Lookup::Unknown };
        // A whole folder that is absent may be one that the user is meant to clone.
        let has_folder = local_paths().any(|local| local.parent().is_some_and(Path::is_dir));
        let is_closed = path.is_some_and(|path| self.closed.iter().any(|at| within(&path, at).is_some()));
        let is_exact = is_closed && self.is_exact;
        if !is_exact {
            // Where a job starts, and what its image copied where, is seldom written down.
            let candidates = project.files_named(name);
            if let Some(likely) = likeliest(written, beside, candidates.unwrap_or_default()) {
                return read(&likely);
            }
            if candidates.is_none_or(|candidates| !candidates.is_empty()) {
                return Lookup::Unknown;
            }
        }
        let folders = || written.rsplit('/').skip(1).filter(|part| !matches!(*part, "" | "." | ".."));
        let modules = std::fs::read_to_string(project.root.join(".gitmodules")).unwrap_or_default();
        let is_installed = |part: &str| {
            part.contains("env")
                || matches!(part, "site-packages" | "etc")
                || modules.split(['/', ' ', '\n']).any(|module| module == part)
        };
        let may_be_made = self.may_have_more
            || folders().any(is_installed)
            || self.written.keys().any(|path| path.ends_with(name));
        if may_be_made || written.has_default() || !(name.ends_with(".py") || name.ends_with(".sh")) {
            return Lookup::Unknown;
        }
        let is_unsent = is_exact && beside.join(&**written).is_file();
        match similar(name, beside).filter(|_| !is_unsent) {
            meant if is_closed => {
                Lookup::Missing(Absence { is_certain: is_exact || has_folder, meant, is_unsent })
            }
            // A long name that nearly matches a file beside it is a typo, whatever folder the job starts in.
            Some(meant) if name.len() >= 14 && folders().all(|part| part.contains(is_unknown)) => {
                Lookup::Missing(Absence { is_certain: false, meant: Some(meant), is_unsent })
            }
            _ => Lookup::Unknown,
        }
    }
}

fn read(local: &Path) -> Lookup {
    // A pipe or a device would never end.
    let path = local.canonicalize().ok().filter(|path| path.is_file());
    let file = path.and_then(|path| SourceFile::open(project::display(&path), &path).ok());
    file.map_or(Lookup::Unknown, |file| Lookup::Found(Text::of_file(&file)))
}

/// The file beside the audited one, or else the only one whose path ends as `written` does.
fn likeliest(written: &str, beside: &Path, candidates: &[PathBuf]) -> Option<PathBuf> {
    let is_relative = !written.starts_with(['/', '~']) && !written.contains(is_unknown);
    let parts: Vec<_> = written.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let mut endings = (0..parts.len()).map(|skipped| PathBuf::from_iter(&parts[skipped..]));
    endings.find_map(|ending| {
        let ends_so: Vec<_> = candidates.iter().filter(|path| path.ends_with(&ending)).collect();
        let is_telling = is_relative || ending.components().count() > 1;
        let only =
            ends_so.first().filter(|_| ends_so.len() == 1 && is_telling).map(|path| path.to_path_buf());
        Some(beside.join(&ending)).filter(|path| path.is_file()).or(only)
    })
}

fn similar(name: &str, folder: &Path) -> Option<String> {
    let (stem, extension) = name.rsplit_once('.')?;
    let stem_of = |name: &str| Some(name.strip_suffix(extension)?.strip_suffix('.')?.to_owned());
    let entries = std::fs::read_dir(folder).ok()?.flatten();
    let mut stems: Vec<_> = entries.filter_map(|entry| stem_of(entry.file_name().to_str()?)).collect();
    stems.sort();
    fabrun_spec::closest(stem, stems.iter().map(String::as_str)).map(|stem| format!("{stem}.{extension}"))
}
