//! Fills serde types from the tree, and gives each error the place of the value that caused it.

use std::fmt;
use std::ops::Range;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor};

use super::{Node, Value, scalar};
use crate::problem::Problem;
use crate::suggest::fix_for;

#[derive(Debug)]
pub struct Error {
    pub problem: Problem,
    pub span: Option<Range<usize>>,
}

impl Error {
    pub fn at(span: Range<usize>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: Problem::new(message, fix), span: Some(span) }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { problem, span: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem.fmt(formatter)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Problem::from_serde(&message.to_string()).into()
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Str(text) => format!("`{text}`"),
            Unexpected::Bool(_) => "a boolean".into(),
            Unexpected::Unit => "nothing".into(),
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => "a map".into(),
            other => other.to_string(),
        };
        let message = format!("found {found} where another kind of value belongs");
        Problem::new(message, format!("write {expected}")).into()
    }

    fn unknown_variant(written: &str, expected: &'static [&'static str]) -> Self {
        Problem::new(format!("`{written}` is not a known value"), fix_for(written, expected)).into()
    }

    fn unknown_field(written: &str, expected: &'static [&'static str]) -> Self {
        Problem::new(format!("unknown key `{written}`"), fix_for(written, expected)).into()
    }

    fn missing_field(field: &'static str) -> Self {
        Problem::new(format!("`{field}` is missing"), format!("add `{field}:` here")).into()
    }
}

impl Node {
    /// The innermost value that fails gives the error its place.
    fn placed<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.map_err(|mut error| {
            error.span.get_or_insert_with(|| self.span.clone());
            error
        })
    }

    fn mismatch<T>(&self, expected: &str, fix: impl Into<String>) -> Result<T, Error> {
        let found = match &self.value {
            _ if self.is_null() => "nothing".into(),
            Value::Scalar { text, .. } => format!("`{}`", text.lines().next().unwrap_or("")),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a map".into(),
        };
        Err(Error::at(self.span.clone(), format!("expected {expected}, found {found}"), fix))
    }

    fn whole_number<'de, V: Visitor<'de>>(&self, most: i64, visitor: V) -> Result<V::Value, Error> {
        let number = match self.plain_text() {
            Some(text) => scalar::integer(text),
            None => self.text().and_then(|text| text.trim().parse().ok()),
        };
        match number {
            Some(number) if (0..=most).contains(&number) => self.placed(visitor.visit_i64(number)),
            Some(_) => self.mismatch("a number in range", format!("write a number from 0 to {most}")),
            None => self.mismatch("a whole number", "write one number in digits, such as `2`"),
        }
    }
}

impl<'de> IntoDeserializer<'de, Error> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! whole_numbers {
    ($($method:ident: $most:expr),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.whole_number($most.into(), visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Error;

    /// Numbers are handed over as text: the grammars that ask for any value parse it themselves.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.placed(match &self.value {
            _ if self.is_null() => visitor.visit_unit(),
            Value::Scalar { text, plain } => match scalar::boolean(text).filter(|_| *plain) {
                Some(boolean) => visitor.visit_bool(boolean),
                None => visitor.visit_borrowed_str(text),
            },
            Value::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter())),
            Value::Map(entries) => {
                visitor.visit_map(MapDeserializer::new(entries.iter().map(|(k, v)| (k, v))))
            }
        })
    }

    whole_numbers!(deserialize_u8: u8::MAX, deserialize_u16: u16::MAX, deserialize_u32: u32::MAX, deserialize_u64: i64::MAX);

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text().and_then(scalar::float) {
            Some(number) => self.placed(visitor.visit_f64(number)),
            None => self.mismatch("a number", "write digits and a decimal point only, such as `2.5`"),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text() {
            Some("1") => visitor.visit_bool(true),
            Some("0") => visitor.visit_bool(false),
            text => match text.and_then(scalar::boolean) {
                Some(boolean) => visitor.visit_bool(boolean),
                None => self.mismatch("a boolean", "write `true` or `false`"),
            },
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            _ if self.is_null() => self.mismatch("text", "write a value, or remove the line"),
            Value::Scalar { text, .. } => self.placed(visitor.visit_borrowed_str(text)),
            Value::List(_) => self.mismatch("text", "write one value, in quotes if it starts with `[`"),
            Value::Map(_) => {
                self.mismatch("text", "quote the whole value: YAML reads `: ` in it as a key and a value")
            }
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_null() { visitor.visit_none() } else { self.placed(visitor.visit_some(self)) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.placed(visitor.visit_newtype_struct(self))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::List(_) => self.deserialize_any(visitor),
            _ if self.is_null() => self.mismatch("a list", "add items, or remove the line"),
            _ => self.mismatch("a list", "start each item on its own line with `- `, or write `[a, b]`"),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::Map(_) => self.deserialize_any(visitor),
            _ => self.mismatch("a map", "write indented `key: value` lines, with a space after each colon"),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.text().filter(|_| !self.is_null()) {
            Some(text) => self.placed(visitor.visit_enum(text.into_deserializer())),
            None => self.mismatch("one word", fix_for("", variants)),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 char bytes byte_buf unit unit_struct tuple tuple_struct ignored_any
    }
}
