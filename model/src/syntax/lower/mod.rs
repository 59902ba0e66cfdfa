//! Lowers the Python-like syntax tree to statements of one op each. Nothing is ever run as Python.
//!
//! An expression evaluates to a [`Value`]. Constants are folded here. Each op on a tensor becomes a statement
//! whose result is a temporary, which lives until an assignment names it or its line ends.
//!
//! A form that Python runs either gets Python's meaning here, or is refused. The differential test in
//! `tests/suite/python_meaning.rs` holds us to that.

mod aliasing;
mod assign;
mod blocks;
mod builtins;
mod calls;
mod conditions;
mod creation;
mod dialect;
mod evaluate;
mod facts;
mod in_place;
mod index;
mod mesh;
mod numbers;
mod operators;
mod seeds;
mod sharding;
mod spellings;
mod tensors;
mod training;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use spellings::Spelling;

use super::SourceMap;
use super::lex::{self, Token};
use super::tree::{Line, Site};
use super::{Expr, Loop, Name, Program, RuntimeLimits, Statement, parse};
use crate::diagnostic::{Cause, Diagnostic, Position, Result, problem, require};
use crate::limits::{MAX_FILE_BYTES, MAX_LINE_OPS};
use crate::{Mesh, Op, Step};
use dialect::Dialect;
use facts::Facts;
use seeds::Seeding;
use sharding::Sharding;
use training::Layers;
use value::{Object, Value};

/// The program's one loop, as a range of the emitted statements.
struct LoopSpan {
    variable: Name,
    count: u64,
    /// The index of the loop's first statement.
    start: usize,
    /// The index after the loop's last statement, once that is known.
    end: Option<usize>,
}

#[derive(Default)]
struct Lowering<'t> {
    mesh: Option<Mesh>,
    limits: Option<RuntimeLimits>,
    flattened: Vec<Name>,
    statements: Vec<Statement>,
    spans: Vec<Range<usize>>,
    repeat: Option<LoopSpan>,
    mistakes: Vec<Diagnostic>,

    names: BTreeMap<Name, Value>,
    /// The names whose value refers to another name's tensor, net or optimizer.
    aliases: BTreeSet<Name>,
    /// Every word of the text, so that no temporary gets the name of one.
    words: BTreeSet<&'t str>,
    dialect: Dialect,
    /// Whether the text has `.grad`, which in PyTorch is the gradient itself and not a copy.
    reads_grad: bool,
    temporaries: BTreeMap<Name, Range<usize>>,
    /// The temporaries that are released at the end of the current line.
    fresh: Vec<Name>,
    /// The index of the current line's first statement. Earlier statements no longer change.
    line_start: usize,

    /// The expression being lowered.
    site: Site,
    /// Whether a [`Spelling`] is being expanded, during which `site` stays at the user's call.
    in_spelling: bool,
    /// The number of blocks around the current line.
    depth: usize,
    /// Whether the current line is in an unrolled loop.
    is_unrolled: bool,
    in_no_grad: bool,
    /// The position of the one loop that is kept instead of unrolled.
    chosen_loop: Position,
    /// The position of each function that has not been called yet.
    uncalled: BTreeMap<Name, Position>,
    /// Roughly how many bytes expanding constants, functions and loops has added to the text.
    added_bytes: usize,
    facts: Facts,
    sharding: Sharding,
    layers: Layers,
    seedings: Vec<Seeding>,
    /// The local variables of each function that is running, the outermost first.
    locals: Vec<Vec<Name>>,
    /// Whether some tensor is on a submesh, so that `.device_mesh` may not be the whole mesh.
    uses_submesh: bool,
    /// Whether a view was made under `no_grad`. PyTorch lets that require grad without a graph.
    has_view_without_graph: bool,
    /// Whether a tensor with a gradient has stopped requiring grad. PyTorch keeps that gradient.
    has_dropped_gradient: bool,
}

pub(super) fn file(text: &str) -> (Program, SourceMap) {
    let lines = lex::lines(text);
    let words = lines
        .iter()
        .flat_map(|line| &line.lexemes)
        .filter_map(|lexeme| if let Token::Word(word) = lexeme.token { Some(word) } else { None });
    let words: BTreeSet<_> = words.collect();
    let has_pair = |pair: [Token<'_>; 2]| {
        let mut pairs = lines.iter().flat_map(|line| line.lexemes.windows(2));
        pairs.any(|found| [found[0].token, found[1].token] == pair)
    };
    let dialect = Dialect::of(&words, has_pair([Token::Word("mesh"), Token::Symbol("(")]));
    let reads_grad = has_pair([Token::Symbol("."), Token::Word("grad")]);
    let lines = parse::file(&lines);
    let chosen_loop =
        blocks::longest_loop(&lines).map(|line| line.site.position).unwrap_or_default();
    let mut lowering = Lowering { words, dialect, reads_grad, chosen_loop, ..Lowering::default() };
    lowering.block(&lines);
    lowering.finish()
}

/// Parses text that this crate supplies, such as a spelling's definition.
fn definition(text: &str) -> Vec<Line> {
    text.lines().flat_map(|line| parse::file(&lex::lines(line))).collect()
}

/// A mistake that only results from one already reported. Its empty message keeps it from being shown.
fn already_reported() -> Diagnostic {
    Diagnostic::new(Cause::Name, "")
}

impl Lowering<'_> {
    fn finish(mut self) -> (Program, SourceMap) {
        if self.mistakes.is_empty() {
            let uncalled = self.uncalled.iter();
            self.mistakes.extend(uncalled.map(|(name, &position)| {
                problem!(Language, "`{name}` is never called, so nothing in it is checked")
                    .at(position)
            }));
            self.mistakes.extend(self.sharding.unfinished());
            let seeded = self.assign_seeds();
            self.mistakes.extend(seeded.err());
            if self.mesh.is_none() && self.mistakes.is_empty() {
                let mistake =
                    problem!(Syntax, "a program starts with its mesh, as in `mesh(dp=2)`");
                self.mistakes.push(mistake.at(Position::START));
            }
        }
        let mut program = Program::new(self.mesh_so_far());
        program.limits = self.limits.unwrap_or_default();
        (program.flattened, program.before) = (self.flattened, self.statements);
        if let Some(LoopSpan { variable, count, start, end }) = self.repeat {
            program.after = program.before.split_off(end.expect("the loop has ended"));
            program.repeat = Some(Loop { variable, count, body: program.before.split_off(start) });
        }
        if self.mistakes.is_empty() {
            self.mistakes.extend(self.facts.verify(&program).err());
        }
        let Self { mistakes: syntax_mistakes, spans, temporaries, .. } = self;
        (program, SourceMap { syntax_mistakes, spans, temporaries })
    }

    /// The mesh, or a placeholder before it is declared. Tensors made that early are replicated on any mesh.
    fn mesh_so_far(&self) -> Mesh {
        self.mesh.clone().unwrap_or_else(|| Mesh::new([("dp", 1)]))
    }

    /// The loop's first step while its body is being lowered, and otherwise `None`.
    fn step(&self) -> Option<Step<'_>> {
        let repeat = self.repeat.as_ref().filter(|repeat| repeat.end.is_none())?;
        Some(Step { variable: &repeat.variable, index: 0 })
    }

    /// Adds to the program's expanded size, which is limited because each line could double it.
    fn add_size(&mut self, bytes: usize) -> Result<()> {
        self.added_bytes = self.added_bytes.saturating_add(bytes);
        require!(
            self.added_bytes <= MAX_FILE_BYTES,
            Limit,
            "with constants and loops expanded, the program is over the limit of {MAX_FILE_BYTES} bytes"
        );
        Ok(())
    }

    /// A name for the value of the expression being lowered.
    fn temporary(&mut self) -> Result<Name> {
        // Each op may scan the earlier ops of its line, so the limit bounds a quadratic cost.
        require!(self.fresh.len() < MAX_LINE_OPS, Limit, "a line has at most {MAX_LINE_OPS} ops");
        let mut name = format!("t{}", self.temporaries.len() + 1);
        while self.words.contains(&*name) {
            name.push('_');
        }
        let name = Name::from(name);
        self.temporaries.insert(name.clone(), self.site.bytes.clone());
        self.fresh.push(name.clone());
        Ok(name)
    }

    fn push(&mut self, mut statement: Statement) -> Result<()> {
        // Substituted constants may nest deeper than the parser allows, and a printed program must parse again.
        if statement.arguments.iter().any(|argument| argument.value.depth() > 8) {
            let text = statement.to_string();
            let is_sound = definition(&text).iter().all(|line| line.mistake().is_none());
            require!(is_sound, Limit, "with its constants expanded, this nests too deep");
        }
        statement.position = self.site.position;
        if statement.op == Op::Del {
            statement.arguments[0].position = statement.position;
        }
        self.statements.push(statement);
        self.spans.push(self.site.bytes.clone());
        Ok(())
    }

    /// Adds the statement, and returns a temporary that holds its result.
    fn emit(&mut self, mut statement: Statement) -> Result<Value> {
        if !statement.op.has_result() {
            return self.push(statement).map(|()| Value::Done);
        }
        let (name, object) = (self.temporary()?, Object::of(statement.op));
        statement.target = Some(name.clone());
        self.push(statement).map(|()| Value::Named(name, object))
    }

    /// The index of the statement that produced `value`, if that is a temporary of the current line.
    fn producer(&self, value: &Value) -> Option<usize> {
        let name = value.name().filter(|name| self.fresh.contains(name))?;
        let mut indices = self.line_start..self.statements.len();
        indices.rfind(|&index| self.statements[index].target.as_ref() == Some(name))
    }

    fn release(&mut self, names: Vec<Name>) -> Result<()> {
        names.into_iter().try_for_each(|name| self.push(Statement::new(Op::Del).arg(name)))
    }
}

impl Expr {
    fn depth(&self) -> usize {
        self.children().into_iter().map(|part| 1 + part.depth()).max().unwrap_or(0)
    }

    /// The expression and all its subexpressions.
    fn nodes(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children().into_iter().flat_map(Self::nodes)).collect()
    }

    fn replace(&mut self, name: &str, by: &Self) {
        match self {
            Self::Name(own) if &**own == name => *self = by.clone(),
            _ => self.children_mut().into_iter().for_each(|child| child.replace(name, by)),
        }
    }
}
