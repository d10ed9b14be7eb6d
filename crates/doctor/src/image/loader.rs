//! Finds libraries as glibc's dynamic loader would, without running anything.

use super::elf::Elf;
use super::tree::Node;
use super::{Image, cache};
use crate::environment::Environment;

/// The container runtime brings these from the host.
const DRIVER_LIBRARIES: [&str; 3] = ["libcuda.so", "libnvidia-", "libnvcuvid."];
/// A real process has a few hundred.
const MAX_OBJECTS: usize = 2000;
const ARM64: u16 = 183;

pub struct Object<'a> {
    /// As the loader found it, which is where `$ORIGIN` starts.
    path: String,
    pub real_path: &'a str,
    pub elf: &'a Elf,
    pub found_by: &'static str,
    /// The real paths of other files that the same search would have found next.
    pub shadows: Vec<&'a str>,
    names: Vec<String>,
    /// The object that needed it.
    parent: Option<usize>,
}

pub struct Process<'a> {
    image: &'a Image,
    machine: u16,
    library_path: &'a str,
    cache: Vec<(&'a str, &'a str)>,
    /// In the order of loading, with the program first if there is one.
    pub objects: Vec<Object<'a>>,
    has_program: bool,
}

pub enum Opened {
    Absent,
    /// A file with the name is there, and is no library.
    Invalid(String),
    /// Its place among the objects, and the libraries that it or its own need and that are not found.
    Found(usize, Vec<String>),
}

impl<'a> Process<'a> {
    pub fn start(image: &'a Image, environment: &'a Environment, program: Option<&str>) -> Self {
        let mut process = Self {
            image,
            machine: image.machine,
            library_path: environment.string("LD_LIBRARY_PATH").unwrap_or_default(),
            cache: cache::entries(image.tree.bytes("/etc/ld.so.cache").unwrap_or_default()),
            objects: Vec::new(),
            has_program: false,
        };
        // A program's `$ORIGIN` is that of the file itself, and not of a link to it.
        if let Some((real_path, _)) = program.and_then(|path| image.tree.find(path)) {
            process.has_program = process.map(real_path, None, None).is_ok();
        }
        let listed = String::from_utf8_lossy(image.tree.bytes("/etc/ld.so.preload").unwrap_or_default());
        let given = environment.string("LD_PRELOAD").unwrap_or_default();
        let preloads = given.split([' ', ':']).chain(listed.split_whitespace());
        for name in preloads.filter(|name| !name.is_empty()).take(MAX_OBJECTS) {
            let (count, program) = (process.objects.len(), process.has_program.then_some(0));
            if process.map(name, program, program).is_ok_and(|index| index == count) {
                process.objects[count].found_by = "LD_PRELOAD";
            }
        }
        process.map_dependencies(0);
        process
    }

    /// `dlopen`, called from the object `caller` or else from the program.
    pub fn open(&mut self, name: &str, caller: Option<usize>) -> Opened {
        let count = self.objects.len();
        match self.map(name, caller.or(self.has_program.then_some(0)), None) {
            Ok(index) => Opened::Found(index, self.map_dependencies(count)),
            Err(Some(path)) => Opened::Invalid(path),
            Err(None) => Opened::Absent,
        }
    }

    /// Breadth first, from the object `first` on. Gives the names that are not found.
    fn map_dependencies(&mut self, first: usize) -> Vec<String> {
        let (mut missing, mut index) = (Vec::new(), first);
        while let Some(elf) = self.objects.get(index).map(|object| object.elf).filter(|_| index < MAX_OBJECTS)
        {
            for name in &elf.needed {
                let is_provided =
                    DRIVER_LIBRARIES.iter().any(|lib| name.starts_with(lib)) || name.starts_with("ld-linux");
                let is_found = self.map(name, Some(index), Some(index)).is_ok();
                if !is_found && !is_provided && !missing.contains(name) {
                    missing.push(name.clone());
                }
            }
            index += 1;
        }
        // An image with no C library is a part of one, to be copied into another.
        if missing.iter().any(|name| name == "libc.so.6") {
            let of_libc = ["libc.", "libm.", "libdl.", "libpthread.", "librt."];
            missing.retain(|name| !of_libc.iter().any(|lib| name.starts_with(lib)));
        }
        missing
    }

    /// The error has the path of a file that has the name and is no library.
    fn map(
        &mut self,
        name: &str,
        requester: Option<usize>,
        parent: Option<usize>,
    ) -> Result<usize, Option<String>> {
        let is_named = |object: &Object<'_>| {
            object.elf.soname.as_deref() == Some(name) || object.names.iter().any(|known| known == name)
        };
        if let Some(index) = self.objects.iter().position(is_named) {
            return Ok(index);
        }
        let tree = &self.image.tree;
        let candidates = self.candidates(name, requester);
        let mut found = candidates.iter().filter_map(|(path, found_by)| match tree.find(path)? {
            (_, Node::Elf(elf)) if elf.machine != self.machine => None,
            (real_path, node) => Some((path, *found_by, real_path, node)),
        });
        let (path, found_by, real_path, node) = found.next().ok_or(None)?;
        let Node::Elf(elf) = node else { return Err(Some(path.clone())) };
        // Hard links share one parsed file.
        let is_same = |other: &Elf| std::ptr::eq(other, &**elf);
        let mut shadows: Vec<_> = found
            .filter(|(.., node)| matches!(node, Node::Elf(other) if !is_same(other)))
            .map(|(_, _, path, _)| path)
            .collect();
        shadows.sort_unstable();
        shadows.dedup();
        let index = self.objects.iter().position(|object| is_same(object.elf)).unwrap_or(self.objects.len());
        if index == self.objects.len() {
            let path = path.clone();
            self.objects.push(Object { path, real_path, elf, found_by, shadows, names: Vec::new(), parent });
        }
        self.objects[index].names.push(name.to_owned());
        Ok(index)
    }

    /// Where `name` is looked for, in order, and what leads there.
    fn candidates(&self, name: &str, requester: Option<usize>) -> Vec<(String, &'static str)> {
        let asking = requester.map(|index| &self.objects[index]);
        let program = self.objects.first().filter(|_| self.has_program);
        if name.contains('/') {
            return vec![(self.expand(name, asking), "its path")];
        }
        let mut paths = Vec::new();
        let mut add = |list: Option<&str>, owner: Option<&Object<'_>>, found_by| {
            let folders =
                list.filter(|list| !list.is_empty()).into_iter().flat_map(|list| list.split([':', ';']));
            paths.extend(folders.map(|folder| (format!("{}/{name}", self.expand(folder, owner)), found_by)));
        };
        let runpath = asking.and_then(|object| object.elf.runpath.as_deref());
        if runpath.is_none() {
            let ancestors = std::iter::successors(asking, |object| self.objects.get(object.parent?));
            for object in ancestors.chain(program) {
                add(object.elf.rpath.as_deref(), Some(object), "RPATH");
            }
        }
        add(Some(self.library_path), program, "LD_LIBRARY_PATH");
        add(runpath, asking, "RUNPATH");
        let cached = self.cache.iter().filter(|(cached, _)| *cached == name);
        paths.extend(cached.map(|(_, path)| ((*path).to_owned(), "ld.so.cache")));
        let defaults = self.default_folders();
        paths.extend(defaults.iter().map(|folder| (format!("{folder}/{name}"), "the default folders")));
        paths
    }

    fn architecture(&self) -> &'static str {
        if self.machine == ARM64 { "aarch64" } else { "x86_64" }
    }

    /// They are built into the loader, and differ between Debian's and Red Hat's.
    fn default_folders(&self) -> Vec<String> {
        let has = |path: &str| self.image.tree.find(path).is_some();
        let endings = if has("/lib64/libc.so.6") || has("/usr/lib64/libc.so.6") {
            vec!["64".to_owned()]
        } else {
            vec![format!("/{}-linux-gnu", self.architecture()), String::new()]
        };
        endings.iter().flat_map(|ending| [format!("/lib{ending}"), format!("/usr/lib{ending}")]).collect()
    }

    fn expand(&self, path: &str, owner: Option<&Object<'_>>) -> String {
        let origin =
            owner.and_then(|object| object.path.rsplit_once('/')).map_or("/nowhere", |(folder, _)| folder);
        let library = self.default_folders().swap_remove(0);
        let tokens = [("ORIGIN", origin), ("LIB", &library[1..]), ("PLATFORM", self.architecture())];
        let mut path = path.to_owned();
        if path.contains('$') {
            for (token, value) in tokens {
                path = path.replace(&format!("${{{token}}}"), value).replace(&format!("${token}"), value);
            }
        }
        if path.starts_with('/') {
            path
        } else {
            format!("{}/{path}", self.image.folder.as_deref().unwrap_or_default())
        }
    }
}
