//! tree-sitter's parsers, which go on past what they do not understand.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use tree_sitter::{Node, ParseOptions, Parser, Tree};

use super::Tracer;
use crate::source::Place;
use crate::text::Text;

/// Error recovery can take far longer than parsing.
const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Language {
    Shell,
    Python,
}

thread_local! {
    static PARSERS: RefCell<[Parser; 2]> = RefCell::new(
        [tree_sitter_bash::LANGUAGE, tree_sitter_python::LANGUAGE].map(|language| {
            let mut parser = Parser::new();
            parser.set_language(&language.into()).expect("the grammars are built for this tree-sitter");
            parser
        }),
    );
}

impl Tracer<'_> {
    pub(super) fn parse(&mut self, language: Language, code: &[u8], place: &Place) -> Option<Tree> {
        self.parsed_bytes += code.len();
        let deadline = Instant::now() + TIME_LIMIT;
        let mut progress = |_: &_| {
            if Instant::now() < deadline { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let tree = PARSERS.with_borrow_mut(|parsers| {
            let parser = &mut parsers[language as usize];
            parser.reset();
            let options = ParseOptions::new().progress_callback(&mut progress);
            parser.parse_with_options(&mut |at, _| code.get(at..).unwrap_or_default(), None, Some(options))
        });
        if tree.is_none() {
            self.parsed_bytes = usize::MAX / 2;
            self.gap(place, "it takes too long to parse");
        }
        tree
    }
}

/// Leaves out punctuation and comments.
pub fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).filter(|child| child.kind() != "comment").collect()
}

pub fn fields<'tree>(node: Node<'tree>, name: &str) -> Vec<Node<'tree>> {
    node.children_by_field_name(name, &mut node.walk()).collect()
}

pub fn field_pair<'tree>(node: Node<'tree>, first: &str, second: &str) -> Option<(Node<'tree>, Node<'tree>)> {
    node.child_by_field_name(first).zip(node.child_by_field_name(second))
}

pub fn first_error(mut node: Node<'_>) -> Option<Node<'_>> {
    while node.has_error() {
        match node.children(&mut node.walk()).find(Node::has_error) {
            Some(child) => node = child,
            None => return Some(node),
        }
    }
    None
}

pub fn written<'a>(code: &'a Text, node: Node<'_>) -> &'a str {
    code.get(node.byte_range()).unwrap_or_default()
}
