//! Builds a tree from the parser's events, with aliases and merge keys resolved.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::{Error, scalar};

const MAX_DEPTH: usize = 32;
/// Limits on the document once its aliases are expanded.
const MAX_VALUES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 4 * 1024 * 1024;

#[derive(Debug, Clone)]
pub struct Node {
    pub value: Value,
    pub span: Range<usize>,
}

#[derive(Debug, Clone)]
pub enum Value {
    /// `plain` is false for quoted and block text, which is never null or a boolean.
    Scalar {
        text: Rc<str>,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn plain_text(&self) -> Option<&str> {
        self.text().filter(|_| matches!(self.value, Value::Scalar { plain: true, .. }))
    }

    pub fn is_null(&self) -> bool {
        self.plain_text().is_some_and(scalar::is_null)
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn entry(&self, key: &str) -> Option<&(Node, Node)> {
        self.entries().iter().find(|(name, _)| name.text() == Some(key))
    }

    /// This map with only the keys that `keep` accepts.
    pub fn select(&self, keep: impl Fn(&str) -> bool) -> Node {
        let entries = self.entries().iter().filter(|(key, _)| key.text().is_some_and(&keep));
        Node { value: Value::Map(entries.cloned().collect()), span: self.span.clone() }
    }

    /// Where a dotted path leads, or the last place on it that the file has.
    pub fn locate(&self, path: &str) -> Option<Range<usize>> {
        let (mut node, mut found) = (self, None);
        for step in path.split('.') {
            if let Some((key, value)) = node.entry(step) {
                let on_one_line = value.text().is_some() && value.span.start > key.span.start;
                found = Some(key.span.start..if on_one_line { value.span.end } else { key.span.end });
                node = value;
            } else if let Value::List(items) = &node.value
                && let Some(item) = match step.parse::<usize>() {
                    Ok(index) => items.get(index),
                    Err(_) => items.iter().find(|item| item.text() == Some(step)),
                }
            {
                found = Some(item.span.clone());
                node = item;
            } else {
                break;
            }
        }
        found
    }
}

/// Parses a file that holds one document.
pub fn parse(text: &str) -> Result<Node, Error> {
    let mut builder =
        Builder { text, parser: Parser::new_from_str(text), anchors: HashMap::new(), size: Size::default() };
    let mut document = None;
    loop {
        let (event, span) = builder.next()?;
        if matches!(event, Event::StreamEnd { .. }) {
            break;
        } else if event.is_node() {
            let node = builder.node(event, span, 0)?;
            let span = node.span.clone();
            if !node.is_null() && document.replace(node).is_some() {
                return Err(Error::at(span, "a second document starts here", "put each one in its own file"));
            }
        }
    }
    document
        .ok_or_else(|| Error::at(0..0, "the file is empty", "start it with `type: task` or `type: fleet`"))
}

#[derive(Default, Clone, Copy)]
struct Size {
    values: usize,
    text_bytes: usize,
}

struct Anchored {
    node: Node,
    size: Size,
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    size: Size,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Range<usize>), Error> {
        while let Some(next) = self.parser.next_event() {
            let (event, span) = next.map_err(|error| self.syntax_error(&error))?;
            let ends = matches!(
                event,
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::StreamEnd { .. }
            );
            if ends || event.is_node() {
                return Ok((event, span.byte_range().unwrap_or(0..0)));
            }
        }
        Err(Error::at(0..0, "the file ends too early", "check that it was saved whole"))
    }

    fn syntax_error(&self, error: &ScanError) -> Error {
        let marker = error.marker();
        let at = self.text.char_indices().nth(marker.index()).map_or(self.text.len(), |(offset, _)| offset);
        let line = self.text.lines().nth(marker.line().saturating_sub(1)).unwrap_or("");
        let fix = if line.chars().take_while(|character| character.is_whitespace()).any(|space| space != ' ')
        {
            "indent with plain spaces, not tabs or non-breaking spaces"
        } else if self.text.contains(":\u{a0}") {
            "put a plain space after each colon; this file has a non-breaking one"
        } else if line.starts_with("```") {
            "remove the Markdown fence"
        } else {
            "check the indentation and brackets up to here, and quote text that holds `: ` or starts with a symbol"
        };
        Error::at(at..at, format!("this is not valid YAML: {}", error.info()), fix)
    }

    fn node(&mut self, event: Event<'a>, span: Range<usize>, depth: usize) -> Result<Node, Error> {
        if let Some(id) = event.alias_id() {
            return self.alias(id, span, depth);
        }
        check_depth(depth, &span)?;
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let message = format!("the YAML tag `{}` has no meaning here", tag.original());
            return Err(Error::at(span, message, "quote text that starts with `!`"));
        }
        let (anchor, size_before) = (event.anchor_id(), self.size);
        let text_bytes = event.scalar().map_or(0, |(text, _)| text.len());
        self.grow(Size { values: 1, text_bytes }, &span)?;
        let value = if let Some((text, style)) = event.scalar() {
            if text.contains('\0') {
                return Err(Error::at(span, "text cannot hold a NUL character", "remove the `\\0`"));
            }
            let tagged_as_text = event.tag().is_some_and(|tag: &Tag| tag.is_yaml_core_schema_tag("str"));
            let plain = matches!(style, ScalarStyle::Plain { .. }) && !tagged_as_text;
            Value::Scalar { text: text.into(), plain }
        } else if matches!(event, Event::SequenceStart { .. }) {
            Value::List(self.children(depth)?)
        } else {
            Value::Map(pair_up(self.children(depth)?)?)
        };
        let span = match &value {
            Value::Map(entries) if span.is_empty() => {
                entries.first().map_or(span, |(key, _)| key.span.clone())
            }
            _ => span,
        };
        let node = Node { value, span };
        if let Some(id) = anchor {
            let size = Size {
                values: self.size.values - size_before.values,
                text_bytes: self.size.text_bytes - size_before.text_bytes,
            };
            self.anchors.insert(id, Anchored { node: node.clone(), size });
        }
        Ok(node)
    }

    fn alias(&mut self, id: usize, span: Range<usize>, depth: usize) -> Result<Node, Error> {
        let Some(size) = self.anchors.get(&id).map(|anchored| anchored.size) else {
            return Err(Error::at(span, "this alias is inside the value that it names", "remove the alias"));
        };
        self.grow(size, &span)?;
        let node = &self.anchors[&id].node;
        check_depth(depth + height(node), &span)?;
        Ok(node.clone())
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Error> {
        let mut children = Vec::new();
        loop {
            let (event, span) = self.next()?;
            if !event.is_node() {
                return Ok(children);
            }
            children.push(self.node(event, span, depth + 1)?);
        }
    }

    fn grow(&mut self, by: Size, span: &Range<usize>) -> Result<(), Error> {
        self.size.values += by.values;
        self.size.text_bytes += by.text_bytes;
        if self.size.values > MAX_VALUES || self.size.text_bytes > MAX_TEXT_BYTES {
            let message = "with its aliases expanded, the file is over the limit of 100,000 values or 4 MiB";
            return Err(Error::at(span.clone(), message, "use fewer values and aliases"));
        }
        Ok(())
    }
}

fn check_depth(depth: usize, span: &Range<usize>) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        let message = format!("values are nested deeper than the limit of {MAX_DEPTH} levels");
        return Err(Error::at(span.clone(), message, "look for a bracket that is not closed"));
    }
    Ok(())
}

fn height(node: &Node) -> usize {
    match &node.value {
        Value::Scalar { .. } => 0,
        Value::List(items) => 1 + items.iter().map(height).max().unwrap_or(0),
        Value::Map(entries) => 1 + entries.iter().map(|(_, value)| height(value)).max().unwrap_or(0),
    }
}

/// Pairs keys with values, and applies `<<`: a map's own keys win, then earlier merged maps.
fn pair_up(children: Vec<Node>) -> Result<Vec<(Node, Node)>, Error> {
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    let mut seen = HashSet::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(mut value)) = (children.next(), children.next()) {
        let Some(name) = key.text() else {
            let fix = "quote a value that starts with `{` or `[`";
            return Err(Error::at(key.span, "a key must be text", fix));
        };
        if key.plain_text() == Some("<<") {
            match value.value {
                Value::List(maps) => merged.extend(maps),
                _ => merged.push(value),
            }
            continue;
        }
        if !seen.insert(name.to_owned()) {
            let message = format!("`{name}` is set twice");
            return Err(Error::at(key.span, message, "remove one of the two"));
        }
        if value.is_null() && value.span.is_empty() {
            value.span = key.span.clone();
        }
        entries.push((key, value));
    }
    for map in merged {
        let Value::Map(inherited) = map.value else {
            return Err(Error::at(map.span, "`<<` can merge only maps", "give it an alias of a map"));
        };
        entries.extend(
            inherited.into_iter().filter(|(key, _)| seen.insert(key.text().unwrap_or("").to_owned())),
        );
    }
    Ok(entries)
}
