//! The syntax tree before lowering: the subset of Python's syntax that programs may use.

use std::ops::Range;
use std::rc::Rc;

use super::Name;
use crate::Number;
use crate::diagnostic::{Diagnostic, Position};

/// Where an expression or a line is in the text.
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
    /// An f-string or a string with escapes, with its fields. Only `print` takes one.
    Text(Vec<Item>),
    Ellipsis,
    List(Vec<Item>),
    Tuple(Vec<Item>),
    Dict(Vec<(Node, Node)>),
    /// `item for target in source`. In square brackets it is a starred item of the list.
    Comprehension(Box<[Node; 3]>),
    Attribute(Box<Node>, Name),
    Call(Box<Node>, Vec<Item>),
    /// `base[index]`
    Index(Box<[Node; 2]>),
    /// A slice's start, stop and step.
    Slice(Box<[Option<Node>; 3]>),
    Unary(&'static str, Box<Node>),
    Binary(&'static str, Box<[Node; 2]>),
    /// `then if condition else otherwise`, in that order.
    Conditional(Box<[Node; 3]>),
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
    /// Where the line is. The byte range includes its body.
    pub site: Site,
    pub body: Rc<[Line]>,
}

#[derive(Debug)]
pub(super) enum Action {
    Pass,
    Evaluate(Node),
    /// The targets of an assignment, and the value.
    Assign(Vec<Node>, Node),
    /// `target += value`, with the operator stripped of its `=`.
    Update(Node, &'static str, Node),
    Del(Vec<Node>),
    Import(Vec<Import>),
    Assert(Node),
    /// `for target in iterable`
    For(Node, Node),
    With(Node),
    If(Node),
    Def(Name),
    /// A line that does not parse, with the names that it seems to assign.
    Broken(Diagnostic, Vec<Name>),
}

/// One name of an `import`. For `from a.b import c as d`, the fields are `d`, `a`, `b` and `c`.
#[derive(Debug)]
pub(super) struct Import {
    pub name: Name,
    pub package: Name,
    pub module: Name,
    pub member: Name,
}

impl Form {
    pub fn parts(&self) -> Vec<&Node> {
        let nodes = |items| <[Item]>::iter(items).map(|item| &item.node);
        match self {
            Self::Word(_) | Self::Number(_) | Self::Str(_) | Self::Ellipsis => Vec::new(),
            Self::Text(items) | Self::List(items) | Self::Tuple(items) => nodes(items).collect(),
            Self::Dict(pairs) => pairs.iter().flat_map(|(key, value)| [key, value]).collect(),
            Self::Comprehension(parts) | Self::Conditional(parts) => parts.iter().collect(),
            Self::Attribute(operand, _) | Self::Unary(_, operand) => vec![operand],
            Self::Call(callee, items) => nodes(items).chain([&**callee]).collect(),
            Self::Index(parts) | Self::Binary(_, parts) => parts.iter().collect(),
            Self::Slice(parts) => parts.iter().flatten().collect(),
        }
    }
}

impl Node {
    pub fn word(&self) -> Option<&Name> {
        if let Form::Word(word) = &self.form { Some(word) } else { None }
    }

    /// The arguments, if this node is a call of the bare name `word`.
    pub fn call_of(&self, word: &str) -> Option<&[Item]> {
        let Form::Call(callee, items) = &self.form else { return None };
        callee.word().is_some_and(|own| &**own == word).then_some(items)
    }

    /// The name of the function or method, if this node is a call.
    pub fn called_name(&self) -> Option<&Name> {
        let Form::Call(callee, _) = &self.form else { return None };
        if let Form::Word(name) | Form::Attribute(_, name) = &callee.form {
            Some(name)
        } else {
            None
        }
    }

    /// Whether `test` holds for this node or one inside it.
    pub fn contains(&self, test: &dyn Fn(&Self) -> bool) -> bool {
        test(self) || self.form.parts().into_iter().any(|part| part.contains(test))
    }

    /// The names that this node assigns when it is the target of an assignment.
    pub fn names(&self) -> Vec<Name> {
        match &self.form {
            Form::Word(name) => vec![name.clone()],
            Form::List(items) | Form::Tuple(items) => {
                items.iter().flat_map(|item| item.node.names()).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Line {
    pub fn mistake(&self) -> Option<&Diagnostic> {
        if let Action::Broken(mistake, _) = &self.action { Some(mistake) } else { None }
    }

    /// Whether an expression of this line or its body has the name.
    pub fn reads(&self, name: &Name) -> bool {
        let has_name = |node: &Node| node.contains(&|part| part.word() == Some(name));
        let is_own = match &self.action {
            Action::Evaluate(node)
            | Action::Assert(node)
            | Action::Assign(_, node)
            | Action::For(_, node)
            | Action::With(node)
            | Action::If(node) => has_name(node),
            Action::Update(target, _, source) => has_name(target) || has_name(source),
            _ => false,
        };
        is_own || self.body.iter().any(|line| line.reads(name))
    }

    /// The names that this line or its body assigns.
    pub fn assigned(&self) -> Vec<Name> {
        let mut names = match &self.action {
            Action::Assign(targets, _) => targets.iter().flat_map(Node::names).collect(),
            Action::Update(target, ..) | Action::For(target, _) => target.names(),
            Action::Import(imports) => imports.iter().map(|import| import.name.clone()).collect(),
            Action::Def(name) => return vec![name.clone()],
            Action::Broken(_, names) => names.clone(),
            _ => Vec::new(),
        };
        names.extend(self.body.iter().flat_map(Self::assigned));
        names
    }
}
