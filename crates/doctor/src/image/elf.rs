//! What the dynamic loader and NCCL would find in an ELF file, read in one pass and in bounded memory.

use std::io::{self, Read};
use std::ops::Range;

use fabrun_fabric::stack::Version;
use memchr::memmem;
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64};

use crate::text::contains_any;

/// The tables are near the start, or near the end where patchelf has moved them.
const KEPT_BYTES: u64 = 24 << 20;
const CHUNK_BYTES: usize = 256 << 10;
/// Longer than any marker with its version, so that none is cut in two.
const OVERLAP_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 4096;
const MAX_ENTRIES: usize = 1024;

#[derive(Debug, Default)]
pub struct Elf {
    /// Its `e_machine`, or 0 if it is not 64-bit and little-endian.
    pub machine: u16,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
    /// The NCCL that is compiled into it.
    pub nccl: Option<Version>,
    pub ofi: Option<Version>,
    /// The versions of NCCL's network interface that it exports.
    pub network_interfaces: Vec<u32>,
    pub has_tuner: bool,
    /// Whether it names CUDA's libraries, as a libfabric that can reach GPU memory does.
    pub mentions_cuda: bool,
}

impl Elf {
    /// Roughly what it takes in memory.
    pub fn weight(&self) -> usize {
        let strings = self.needed.iter().chain(&self.soname).chain(&self.rpath).chain(&self.runpath);
        size_of::<Self>() + strings.map(|string| string.len() + size_of::<String>()).sum::<usize>()
    }
}

/// Parts of a file, by where they start.
#[derive(Default)]
struct Kept(Vec<(Range<u64>, Vec<u8>)>);

impl Kept {
    fn take_in(&mut self, offset: u64, chunk: &[u8]) {
        for (range, bytes) in &mut self.0 {
            let (from, to) = (range.start.max(offset), range.end.min(offset + chunk.len() as u64));
            if from < to {
                bytes.extend_from_slice(&chunk[(from - offset) as usize..(to - offset) as usize]);
            }
        }
    }

    fn get(&self, offset: u64, length: u64) -> Option<&[u8]> {
        self.0.iter().find_map(|(range, bytes)| {
            let start = usize::try_from(offset.checked_sub(range.start)?).ok()?;
            bytes.get(start..)?.get(..usize::try_from(length).ok()?)
        })
    }

    fn table<T: object::Pod>(&self, offset: u64, count: usize) -> Option<Vec<T>> {
        let bytes = self.get(offset, (count * size_of::<T>()) as u64)?;
        bytes.chunks_exact(size_of::<T>()).map(|item| Some(*object::from_bytes::<T>(item).ok()?.0)).collect()
    }

    fn header(&self) -> Option<FileHeader64<LE>> {
        self.get(4, 2).filter(|ident| *ident == [2, 1])?;
        self.table(0, 1)?.pop()
    }

    fn segments(&self) -> Option<Vec<ProgramHeader64<LE>>> {
        let header = self.header()?;
        self.table(header.e_phoff.get(LE), header.e_phnum.get(LE).into())
    }

    fn dynamic_range(&self) -> Option<Range<u64>> {
        let segment =
            self.segments()?.into_iter().find(|segment| segment.p_type.get(LE) == elf::PT_DYNAMIC)?;
        let (start, length) = (segment.p_offset.get(LE), segment.p_filesz.get(LE));
        Some(start..start.checked_add(length.min((MAX_ENTRIES * size_of::<Dyn64<LE>>()) as u64))?)
    }
}

/// What comes before a NUL that is among the first `limit` bytes.
pub fn c_string(bytes: &[u8], limit: usize) -> Option<&[u8]> {
    Some(&bytes[..memchr::memchr(0, &bytes[..bytes.len().min(limit)])?])
}

pub fn read(mut reader: impl Read, size: u64, name: &str) -> io::Result<Elf> {
    let (mut elf, mut kept) = (Elf::default(), Kept::default());
    let ends =
        if size <= 2 * KEPT_BYTES { vec![0..size; 1] } else { vec![0..KEPT_BYTES, size - KEPT_BYTES..size] };
    for range in ends {
        kept.0.push((range.clone(), Vec::with_capacity((range.end - range.start) as usize)));
    }
    // Only these hold a version worth the search.
    let is_searched = contains_any(name, &["nccl", "libtorch_cuda", "libfabric"]);
    let (mut window, mut offset) = (Vec::new(), 0);
    loop {
        let carried = window.len();
        let length = reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut window)?;
        kept.take_in(offset, &window[carried..]);
        if let Some(range) = kept.dynamic_range().filter(|range| offset == 0 && range.start >= KEPT_BYTES) {
            kept.0.push((range, Vec::new()));
        }
        if is_searched {
            search(&mut elf, &window, name);
        }
        if length < CHUNK_BYTES {
            break;
        }
        offset += length as u64;
        window.drain(..window.len() - OVERLAP_BYTES);
    }
    elf.machine = kept.header().map_or(0, |header| header.e_machine.get(LE).0);
    read_dynamic(&mut elf, &kept);
    if name.starts_with("libnccl.so") {
        elf.nccl = elf.nccl.or_else(|| Version::parse(name.strip_prefix("libnccl.so.")?));
    }
    Ok(elf)
}

fn search(elf: &mut Elf, window: &[u8], name: &str) {
    let version_after = |marker: &str, is_whole: &dyn Fn(&str) -> bool| {
        memmem::find_iter(window, marker).find_map(|start| {
            let text = std::str::from_utf8(c_string(&window[start + marker.len()..], 40)?).ok()?;
            Version::parse(text).filter(|_| is_whole(text))
        })
    };
    // Other libraries have messages such as "needs NCCL version 2.17 or later".
    let is_own =
        |text: &str| text.contains("+cuda") || (name.starts_with("libnccl.so") && !text.contains(' '));
    elf.nccl = elf.nccl.or_else(|| version_after("NCCL version ", &is_own));
    if name.contains("nccl") {
        elf.ofi = elf.ofi.or_else(|| version_after("aws-ofi-nccl ", &|_| true));
    }
    elf.mentions_cuda |= name.starts_with("libfabric") && memmem::find(window, b"libcuda").is_some();
}

/// A file whose tables cannot be found gets no dependencies, so none is reported missing.
fn read_dynamic(elf: &mut Elf, kept: &Kept) -> Option<()> {
    let range = kept.dynamic_range()?;
    let entries =
        kept.table::<Dyn64<LE>>(range.start, (range.end - range.start) as usize / size_of::<Dyn64<LE>>())?;
    let entries = entries.iter().take_while(|entry| entry.d_tag.get(LE) != elf::DT_NULL);
    let values = |tag| {
        entries.clone().filter(move |entry| entry.d_tag.get(LE) == tag).map(|entry| entry.d_val.get(LE))
    };
    let address = values(elf::DT_STRTAB).next()?;
    let mut loaded = kept.segments()?.into_iter().filter(|segment| segment.p_type.get(LE) == elf::PT_LOAD);
    let offset = loaded.find_map(|segment| {
        let within = address.checked_sub(segment.p_vaddr.get(LE))?;
        segment.p_offset.get(LE).checked_add(within).filter(|_| within < segment.p_filesz.get(LE))
    })?;
    let table = kept.get(offset, values(elf::DT_STRSZ).next()?)?;
    let string = |start: u64| {
        let rest = table.get(usize::try_from(start).ok()?..)?;
        Some(String::from_utf8_lossy(c_string(rest, MAX_NAME_BYTES)?).into_owned())
    };
    elf.needed = values(elf::DT_NEEDED).filter_map(string).collect();
    elf.soname = values(elf::DT_SONAME).find_map(string);
    elf.runpath = values(elf::DT_RUNPATH).find_map(string);
    elf.rpath = values(elf::DT_RPATH).find_map(string).filter(|_| elf.runpath.is_none());
    let symbol = "ncclNetPlugin_v";
    let exported = memmem::find_iter(table, symbol)
        .filter_map(|start| string((start + symbol.len()) as u64)?.parse().ok());
    elf.network_interfaces = exported.take(32).collect();
    elf.has_tuner = memmem::find(table, b"ncclTunerPlugin_v").is_some();
    Some(())
}
