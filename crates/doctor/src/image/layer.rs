//! One layer's entries, with the few files that matter kept in memory. Nothing is written to disk.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::elf;
use super::tree::Node;
use crate::text::{contains_any, file_name};

/// An image may grow to this, and beyond it to a multiple of its packed size. Real ones grow threefold.
const FREE_BYTES: u64 = 512 << 20;
const MAX_GROWTH: u64 = 100;
/// For an entry's name and attributes, which the tar reader holds whole.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
const MAX_SCRIPT_BYTES: u64 = 128 << 10;
const MAX_SETTING_BYTES: u64 = 64 << 20;
/// What says which distribution an image is, and which packages it has.
const PACKAGE_LISTS: [&str; 6] = [
    "/etc/os-release",
    "/usr/lib/os-release",
    "/var/lib/dpkg/status",
    "/lib/apk/db/installed",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
];
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Entry {
    /// From the root, with no `.`, `..` or closing slash.
    pub path: Box<str>,
    pub change: Change,
}

#[derive(Clone)]
pub enum Change {
    Put(Node),
    HardLink(Box<str>),
}

/// What one image may still take in memory.
pub struct Budget {
    listing: usize,
    /// A separate budget for shell scripts, so that many Python files cannot crowd out an entry point.
    shell: u64,
    python: u64,
    /// Over all layers so far.
    growth: Growth,
}

#[derive(Default, Clone, Copy)]
pub struct Growth {
    packed: u64,
    unpacked: u64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { listing: 200 << 20, shell: 16 << 20, python: 8 << 20, growth: Growth::default() }
    }
}

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.listing =
            self.listing.checked_sub(bytes).context("it has more files than the limit of about a million")?;
        Ok(())
    }

    pub fn entry(&mut self, path: String, change: Change) -> Result<Entry> {
        let target = match &change {
            Change::HardLink(target) | Change::Put(Node::Link(target)) => target.len(),
            Change::Put(_) => 0,
        };
        self.spend(path.len() + target + 96)?;
        Ok(Entry { path: path.into(), change })
    }

    /// Reads as much of a regular file as is needed.
    pub fn file(&mut self, path: &str, size: u64, mut reader: impl Read) -> Result<Node> {
        let name = file_name(path);
        let mut start = Vec::new();
        reader.by_ref().take(4).read_to_end(&mut start)?;
        let mut whole = (&start[..]).chain(reader);
        if start == b"\x7fELF" {
            let elf = elf::read(whole, size, name)?;
            self.spend(elf.weight())?;
            return Ok(Node::Elf(Arc::new(elf)));
        }
        let is_setting = name.ends_with("nccl.conf")
            || path.starts_with("/etc/ld.so.")
            || PACKAGE_LISTS.iter().any(|list| path.starts_with(list));
        let is_library = contains_any(path, &["/lib/python", "/.cache/", "/usr/share/", "/node_modules/"]);
        let is_script = start.starts_with(b"#!")
            || [".sh", ".py", ".env", ".conf"].iter().any(|ending| name.ends_with(ending));
        let room = if name.ends_with(".py") { &mut self.python } else { &mut self.shell };
        if is_setting && size <= MAX_SETTING_BYTES {
            self.spend(size as usize)?;
        } else if is_script && !is_library && size <= MAX_SCRIPT_BYTES.min(*room) {
            *room -= size;
        } else {
            return Ok(Node::Other);
        }
        let mut bytes = Vec::new();
        whole.read_to_end(&mut bytes)?;
        Ok(Node::Bytes(bytes.into()))
    }
}

/// Counts what passes, and fails once that is more than `limit` allows.
struct Metered<'a, R> {
    inner: R,
    count: &'a Cell<u64>,
    limit: &'a dyn Fn(u64) -> Result<(), &'static str>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.count.set(self.count.get() + length as u64);
        (self.limit)(self.count.get()).map_err(io::Error::other)?;
        Ok(length)
    }
}

/// Calls `visit` for each entry of a tar file that is plain, or packed with gzip or zstd.
pub fn each_entry(
    reader: impl Read,
    earlier: Growth,
    mut visit: impl FnMut(&mut tar::Entry<'_, &mut dyn Read>) -> Result<()>,
) -> Result<Growth> {
    let (packed, unpacked) = (Cell::new(earlier.packed), Cell::new(earlier.unpacked));
    let allowed = Cell::new(earlier.unpacked + MAX_HEADER_BYTES);
    let mut reader =
        BufReader::with_capacity(BUFFER_BYTES, Metered { inner: reader, count: &packed, limit: &|_| Ok(()) });
    let decoder: Box<dyn Read> = match reader.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(reader)?),
        _ => Box::new(reader),
    };
    let limit = |count: u64| {
        if count > FREE_BYTES + MAX_GROWTH * packed.get() {
            return Err("it unpacks to over 100 times its size, as a decompression bomb does");
        }
        if count > allowed.get() { Err("an entry's header is over the limit of 1 MiB") } else { Ok(()) }
    };
    let mut stream =
        Metered { inner: BufReader::with_capacity(BUFFER_BYTES, decoder), count: &unpacked, limit: &limit };
    let mut archive = tar::Archive::new(&mut stream as &mut dyn Read);
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowed.set(unpacked.get().saturating_add(entry.size()).saturating_add(MAX_HEADER_BYTES));
        visit(&mut entry)?;
    }
    // The checksum is at the very end.
    allowed.set(u64::MAX);
    io::copy(&mut stream, &mut io::sink())?;
    Ok(Growth { packed: packed.get(), unpacked: unpacked.get() })
}

pub fn read(reader: impl Read, budget: &mut Budget) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    budget.growth = each_entry(reader, budget.growth, |entry| {
        let path = inside(&entry.path_bytes())?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let change = match entry.header().entry_type() {
            EntryType::XGlobalHeader => return Ok(()),
            EntryType::Directory => Change::Put(Node::Folder),
            EntryType::Symlink => Change::Put(Node::Link(String::from_utf8_lossy(&target).into())),
            EntryType::Link => Change::HardLink(inside(&target)?.into()),
            EntryType::Regular => Change::Put(budget.file(&path, entry.size(), entry)?),
            _ => Change::Put(Node::Other),
        };
        entries.push(budget.entry(path, change)?);
        Ok(())
    })?;
    Ok(entries)
}

pub fn inside(name: &[u8]) -> Result<String> {
    ensure!(name.len() <= MAX_PATH_BYTES, "a path is longer than the limit of {MAX_PATH_BYTES} bytes");
    let (name, mut parts) = (String::from_utf8_lossy(name), Vec::new());
    for part in name.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match part {
            ".." if parts.pop().is_none() => bail!("the path `{}` leaves the image", name.escape_debug()),
            ".." => {}
            _ => parts.push(part),
        }
    }
    Ok(parts.iter().flat_map(|part| ["/", part]).collect())
}

/// An unpacked root file system, as one layer. Links are recorded and never followed.
pub fn read_folder(root: &Path, budget: &mut Budget) -> Result<Vec<Entry>> {
    ensure!(std::fs::metadata(root)?.is_dir(), "it is not a folder");
    let is_kernel = |entry: &ignore::DirEntry| {
        entry.depth() == 1 && ["proc", "sys", "dev"].iter().any(|name| entry.file_name() == *name)
    };
    let mut walk = ignore::WalkBuilder::new(root);
    walk.standard_filters(false).filter_entry(move |entry| !is_kernel(entry));
    let mut entries = Vec::new();
    // What only root may read holds no library that a job could load.
    for entry in walk.build().flatten().skip(1) {
        let path = inside(entry.path().strip_prefix(root)?.as_os_str().as_encoded_bytes())?;
        let node = match entry.file_type() {
            Some(kind) if kind.is_dir() => Node::Folder,
            Some(kind) if kind.is_symlink() => {
                Node::Link(std::fs::read_link(entry.path())?.to_string_lossy().into())
            }
            Some(kind)
                if kind.is_file()
                    && let Ok(file) = std::fs::File::open(entry.path()) =>
            {
                budget.file(&path, file.metadata()?.len(), file)?
            }
            _ => Node::Other,
        };
        entries.push(budget.entry(path, Change::Put(node))?);
    }
    Ok(entries)
}
