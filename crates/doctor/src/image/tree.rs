//! An image's file system: its layers applied in order, with their whiteouts and links.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::elf::Elf;
use super::layer::{Change, Entry};

/// Linux's own limit for one lookup.
const MAX_LINKS: usize = 40;
const MAX_IMPLIED_BYTES: usize = 32 << 20;

#[derive(Debug, Clone)]
pub enum Node {
    Folder,
    Link(Box<str>),
    Elf(Arc<Elf>),
    /// A script or a setting.
    Bytes(Arc<[u8]>),
    Other,
}

/// By each path from the root, with no link in its folders. The root itself is the empty path.
#[derive(Default)]
pub struct Tree {
    nodes: BTreeMap<Box<str>, Node>,
    /// The paths of folders that no layer lists, which its reader could not count.
    implied_bytes: usize,
}

impl Tree {
    pub fn apply(&mut self, layer: Vec<Entry>) -> Result<()> {
        // When a folder replaces a link, the folder's entries must not be applied to the link's target.
        for entry in layer.iter().filter(|entry| matches!(entry.change, Change::Put(Node::Folder))) {
            if let Some(node @ Node::Link(_)) = self.nodes.get_mut(&entry.path) {
                *node = Node::Folder;
            }
        }
        // A whiteout hides only what the layers below have.
        for entry in &layer {
            let Some((folder, name)) = entry.path.rsplit_once('/') else { continue };
            let Some(hidden) = name.strip_prefix(".wh.") else { continue };
            match self.real_path(folder) {
                Some(folder) if hidden == ".wh..opq" => self.empty(&folder),
                Some(folder) => self.remove(&format!("{folder}/{hidden}")),
                None => {}
            }
        }
        let mut last_folder = (String::new(), String::new());
        for Entry { path, change } in layer {
            let Some((folder, name)) = path.rsplit_once('/') else { continue };
            if name.starts_with(".wh.") {
                continue;
            }
            if last_folder.0 != folder {
                let real =
                    self.real_path(folder).with_context(|| format!("the links to `{folder}` form a loop"))?;
                self.make_folders(&real);
                ensure!(self.implied_bytes <= MAX_IMPLIED_BYTES, "its folders are nested too deeply");
                last_folder = (folder.to_owned(), real);
            }
            let node = match change {
                Change::Put(node) => node,
                Change::HardLink(target) => {
                    let found = self.nodes.get(&target).or_else(|| Some(self.find(&target)?.1));
                    found.cloned().with_context(|| {
                        format!("`{path}` is a hard link to `{target}`, which is not there")
                    })?
                }
            };
            let path = format!("{}/{name}", last_folder.1);
            if !matches!(node, Node::Folder) && matches!(self.nodes.get(&*path), Some(Node::Folder)) {
                self.empty(&path);
            }
            self.nodes.insert(path.into(), node);
        }
        Ok(())
    }

    fn make_folders(&mut self, mut path: &str) {
        while let Some((parent, _)) =
            path.rsplit_once('/').filter(|_| !matches!(self.nodes.get(path), Some(Node::Folder)))
        {
            self.nodes.insert(path.into(), Node::Folder);
            self.implied_bytes += path.len() + 64;
            path = parent;
        }
    }

    fn remove(&mut self, path: &str) {
        self.nodes.remove(path);
        self.empty(path);
    }

    fn empty(&mut self, folder: &str) {
        let inside: Vec<Box<str>> = self.under(folder).map(|(path, _)| path.into()).collect();
        inside.iter().for_each(|path| drop(self.nodes.remove(path)));
    }

    /// Everything in `folder`, at any depth.
    pub fn under(&self, folder: &str) -> impl Iterator<Item = (&str, &Node)> + use<'_> {
        // `0` is the character after `/`.
        let (first, after) = (format!("{folder}/"), format!("{folder}0"));
        let range = self.nodes.range::<str, _>((Bound::Included(&*first), Bound::Excluded(&*after)));
        range.map(|(path, node)| (&**path, node))
    }

    /// With every link followed, as in a chroot. It need not exist; `None` is a loop.
    pub fn real_path(&self, path: &str) -> Option<String> {
        let (mut real, mut links) = (String::new(), 0);
        let mut pending: Vec<_> = path.rsplit('/').collect();
        while let Some(part) = pending.pop() {
            let parent = real.len();
            match part {
                "" | "." => {}
                // `missing/..` is as missing to the kernel as `missing` is.
                ".." if real.is_empty() || self.nodes.contains_key(&*real) => {
                    real.truncate(real.rfind('/').unwrap_or(0))
                }
                _ => {
                    real.extend(["/", part]);
                    if let Some(Node::Link(target)) = self.nodes.get(&*real) {
                        links = Some(links + 1).filter(|links| *links <= MAX_LINKS)?;
                        real.truncate(if target.starts_with('/') { 0 } else { parent });
                        pending.extend(target.rsplit('/'));
                    }
                }
            }
        }
        Some(real)
    }

    /// Its real path, and what is there.
    pub fn find(&self, path: &str) -> Option<(&str, &Node)> {
        self.nodes.get_key_value(&*self.real_path(path)?).map(|(path, node)| (&**path, node))
    }

    pub fn bytes(&self, path: &str) -> Option<&[u8]> {
        match self.find(path)? {
            (_, Node::Bytes(bytes)) => Some(bytes),
            _ => None,
        }
    }
}
