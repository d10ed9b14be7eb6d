//! Values that have a short written form, such as `H100:8` or `16GB..`, and often a long one as a map.

mod cpu;
mod duration;
mod env;
mod files;
mod gpu;
mod mount;
mod port;
mod range;
mod repo;
mod selectors;
mod size;

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, Unexpected};

pub use cpu::{Arch, Cpu};
pub use duration::{Duration, IdleDuration, Limit};
pub use env::{Env, EnvValue, check_variable_name};
pub use files::FileMapping;
pub use gpu::{ComputeCapability, Gpu, Vendor};
pub use mount::Mount;
pub(crate) use mount::absolute_mount_path;
pub use port::PortMapping;
pub use range::Range;
pub use repo::{IfExists, Repo};
pub use selectors::{FleetName, InstanceSelector};
pub use size::{Disk, Gigabytes};

use crate::problem::Problem;

/// A value that is read from one piece of text, or from a longer form.
pub trait Shorthand: Sized {
    /// Completes the sentence "write ...".
    const EXPECTED: &'static str;
    /// The map or list form.
    type Long: DeserializeOwned + JsonSchema;

    fn from_text(text: &str) -> Result<Self, Problem>;

    fn from_long(long: Self::Long) -> Result<Self, Problem>;

    fn from_bool(_: bool) -> Option<Self> {
        None
    }

    /// The usual problem: `text` is not this kind of value.
    fn not_understood(text: &str, kind: &str) -> Problem {
        Problem::new(format!("`{text}` is not {kind}"), format!("write {}", Self::EXPECTED))
    }
}

/// The long form of a value that has none.
pub enum NoLongForm {}

impl<'de> Deserialize<'de> for NoLongForm {
    fn deserialize<D: de::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(Problem::new("expected one value, found a list or a map", "write the value on the key's line")
            .into_serde())
    }
}

impl JsonSchema for NoLongForm {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "NoLongForm".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        false.into()
    }
}

pub(crate) struct ShorthandVisitor<T>(pub PhantomData<T>);

impl<'de, T: Shorthand> de::Visitor<'de> for ShorthandVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(T::EXPECTED)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        T::from_bool(value).ok_or_else(|| E::invalid_type(Unexpected::Bool(value), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).map_err(Problem::into_serde)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::from_long(T::Long::deserialize(MapAccessDeserializer::new(map))?).map_err(Problem::into_serde)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<T, A::Error> {
        // serde would fill a struct from a list by position, which no file means.
        let long_form = T::Long::json_schema(&mut schemars::SchemaGenerator::default());
        if long_form.get("type").is_none_or(|kind| kind != "array") {
            return Err(de::Error::invalid_type(Unexpected::Seq, &self));
        }
        T::from_long(T::Long::deserialize(SeqAccessDeserializer::new(items))?).map_err(Problem::into_serde)
    }
}

pub(crate) fn shorthand_schema<T: Shorthand>(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut kinds = vec!["string", "number"];
    if T::from_bool(false).is_some() {
        kinds.push("boolean");
    }
    let short = schemars::json_schema!({ "type": kinds, "description": format!("Write {}.", T::EXPECTED) });
    match T::Long::json_schema(generator) {
        long if long.as_bool() == Some(false) => short,
        long => schemars::json_schema!({ "anyOf": [short, long] }),
    }
}

/// Derives `Deserialize` and `JsonSchema` from a type's [`Shorthand`].
macro_rules! shorthand {
    ($($kind:ty => $name:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::grammar::ShorthandVisitor(std::marker::PhantomData))
            }
        }

        impl schemars::JsonSchema for $kind {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                $name.into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $crate::grammar::shorthand_schema::<Self>(generator)
            }
        }
    )*};
}
pub(crate) use shorthand;

/// One word or a list of them.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct OneOrMany(pub Vec<String>);

impl Shorthand for OneOrMany {
    const EXPECTED: &'static str = "one value or a list";
    type Long = Vec<String>;

    fn from_text(text: &str) -> Result<Self, Problem> {
        Ok(Self(vec![text.to_owned()]))
    }

    fn from_long(items: Vec<String>) -> Result<Self, Problem> {
        Ok(Self(items))
    }
}

shorthand!(OneOrMany => "OneOrMany");

fn without_spaces(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Splits `SOURCE[:TARGET]`, where the source may start with a Windows drive.
fn split_local_path(text: &str) -> (&str, Option<&str>) {
    let has_drive = matches!(text.as_bytes(), [letter, b':', b'\\', ..] if letter.is_ascii_alphabetic());
    let from = if has_drive { 2 } else { 0 };
    match text[from..].find(':') {
        Some(index) => (&text[..from + index], Some(&text[from + index + 1..])),
        None => (text, None),
    }
}

/// Checks a path in a job, which may be relative or start at the job's own home folder.
fn check_job_path(path: &str) -> Result<(), Problem> {
    if path.is_empty() {
        return Err(Problem::new("the path in the job is empty", "write `.` for the working folder"));
    }
    if path.starts_with('~') && path != "~" && !path.starts_with("~/") {
        let fix = "use `~/` or an absolute path";
        return Err(Problem::new(format!("`{path}` names another user's home"), fix));
    }
    Ok(())
}
