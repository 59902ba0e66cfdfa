//! Text as it was typed: the part of Python's syntax that programs may use.

use std::ops::Range;
use std::rc::Rc;

use super::Name;
use crate::Number;
use crate::diagnostic::{Diagnostic, Position};

/// Where something was written.
#[derive(Clone, Debug, Default)]
pub(super) struct Site {
    /// What a message points at: an operator, a method's name, or else the start.
    pub position: Position,
    pub bytes: Range<usize>,
}

#[derive(Debug)]
pub(super) struct Node {
    pub form: Form,
    pub start: Position,
    pub site: Site,
    pub height: usize,
}

#[derive(Debug)]
pub(super) enum Form {
    Word(Name),
    Number(Number),
    Str(Name),
    /// A string that only `print` takes, with its fields.
    Text(Vec<Item>),
    Ellipsis,
    /// Also a tuple.
    List(Vec<Item>),
    Dict(Vec<(Node, Node)>),
    /// `[item for target in source]`
    Comprehension(Box<[Node; 3]>),
    Attribute(Box<Node>, Name),
    Call(Box<Node>, Vec<Item>),
    /// With whether the index is a tuple, as in `x[0, 1]` but not `x[[0, 1]]`.
    Index(Box<[Node; 2]>, bool),
    /// Start, stop and step.
    Slice(Box<[Option<Node>; 3]>),
    Unary(&'static str, Box<Node>),
    Binary(&'static str, Box<[Node; 2]>),
    /// `then if condition else otherwise`, in that order.
    Choice(Box<[Node; 3]>),
}

/// An argument of a call or an item of a list.
#[derive(Debug)]
pub(super) struct Item {
    pub label: Label,
    pub node: Node,
    pub position: Position,
}

#[derive(Debug, PartialEq)]
pub(super) enum Label {
    None,
    Keyword(Name),
    /// `*items`
    Star,
    /// `**keywords`
    Stars,
}

#[derive(Debug)]
pub(super) struct Line {
    pub action: Action,
    /// Its bytes include those of its body.
    pub site: Site,
    pub body: Rc<[Line]>,
}

#[derive(Debug)]
pub(super) enum Action {
    Pass,
    Evaluate(Node),
    /// Targets, and their value.
    Assign(Vec<Node>, Node),
    /// `target += value`, with the operator less its `=`.
    Update(Node, &'static str, Node),
    Del(Vec<Node>),
    /// Each name, with the first and the last word of what it stands for.
    Import(Vec<[Name; 3]>),
    Assert(Node),
    /// A target, and what it runs over.
    For(Node, Node),
    With(Node),
    If(Node),
    Def(Name),
    /// It does not parse, and seems to assign these names.
    Broken(Diagnostic, Vec<Name>),
}

impl Form {
    pub fn parts(&self) -> Vec<&Node> {
        let nodes = |items| <[Item]>::iter(items).map(|item| &item.node);
        match self {
            Self::Word(_) | Self::Number(_) | Self::Str(_) | Self::Ellipsis => Vec::new(),
            Self::Text(items) | Self::List(items) => nodes(items).collect(),
            Self::Dict(pairs) => pairs.iter().flat_map(|(key, value)| [key, value]).collect(),
            Self::Comprehension(parts) | Self::Choice(parts) => parts.iter().collect(),
            Self::Attribute(operand, _) | Self::Unary(_, operand) => vec![operand],
            Self::Call(callee, items) => nodes(items).chain([&**callee]).collect(),
            Self::Index(parts, _) | Self::Binary(_, parts) => parts.iter().collect(),
            Self::Slice(parts) => parts.iter().flatten().collect(),
        }
    }
}

impl Node {
    pub fn word(&self) -> Option<&Name> {
        if let Form::Word(word) = &self.form { Some(word) } else { None }
    }

    /// The arguments, if it is a call of this bare word.
    pub fn call_of(&self, word: &str) -> Option<&[Item]> {
        let Form::Call(callee, items) = &self.form else { return None };
        callee.word().is_some_and(|own| &**own == word).then_some(items)
    }

    /// The names that it assigns as a target.
    pub fn names(&self) -> Vec<Name> {
        match &self.form {
            Form::Word(name) => vec![name.clone()],
            Form::List(items) => items.iter().flat_map(|item| item.node.names()).collect(),
            _ => Vec::new(),
        }
    }
}

impl Line {
    pub fn mistake(&self) -> Option<&Diagnostic> {
        if let Action::Broken(mistake, _) = &self.action { Some(mistake) } else { None }
    }

    /// The names that it or its body assigns.
    pub fn assigned(&self) -> Vec<Name> {
        let mut names = match &self.action {
            Action::Assign(targets, _) => targets.iter().flat_map(Node::names).collect(),
            Action::Update(target, ..) | Action::For(target, _) => target.names(),
            Action::Import(imports) => imports.iter().map(|[name, ..]| name.clone()).collect(),
            Action::Def(name) => return vec![name.clone()],
            Action::Broken(_, names) => names.clone(),
            _ => Vec::new(),
        };
        names.extend(self.body.iter().flat_map(Self::assigned));
        names
    }
}
