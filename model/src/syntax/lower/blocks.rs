//! Lowers lines and blocks. A line with a mistake emits no statement, and poisons the names that it would assign.

use super::assign::require_free;
use super::builtins::range;
use super::dialect::Dialect;
use super::evaluate::{ENVIRONMENT, used_up};
use super::operators::arithmetic;
use super::value::{Origin, Sequence, Value};
use super::{LoopSpan, Lowering, already_reported};
use crate::diagnostic::{Cause, Result, problem, require};
use crate::limits::{MAX_MISTAKES, MAX_NESTING};
use crate::syntax::tree::{Action, Form, Import, Item, Label, Line, Node};
use crate::{Expr, Name, Op, Statement};

/// The loop variable and the arguments of `range`, if the line has the form `for name in range(...)`.
fn bounds(line: &Line) -> Option<(&Name, &[Item])> {
    let Action::For(target, source) = &line.action else { return None };
    let bounds = source
        .call_of("range")
        .filter(|items| items.iter().all(|item| item.label == Label::None))?;
    Some((target.word()?, bounds))
}

/// The `range` loop with the most text, which becomes the program's one loop. All others are unrolled.
pub(super) fn longest_loop(lines: &[Line]) -> Option<&Line> {
    let loops = lines.iter().filter_map(|line| match line.action {
        Action::For(..) => bounds(line).map(|_| line),
        _ => longest_loop(&line.body),
    });
    loops.max_by_key(|line| line.site.bytes.len())
}

impl Lowering<'_> {
    pub(super) fn block(&mut self, lines: &[Line]) {
        self.depth += 1;
        for line in lines {
            let is_over = |mistake: &crate::Diagnostic| mistake.cause == Cause::Limit;
            if self.mistakes.len() >= MAX_MISTAKES || self.mistakes.last().is_some_and(is_over) {
                break;
            }
            self.start_line(line);
            let Err(mistake) = self.line(line) else { continue };
            let mistake = mistake.at(line.site.position);
            if !mistake.message.is_empty() && !self.mistakes.contains(&mistake) {
                self.mistakes.push(mistake);
            }
            self.drop_line();
            let variable = self.step().map(|step| Name::from(step.variable));
            for name in line.assigned().into_iter().filter(|name| Some(name) != variable.as_ref()) {
                self.names.insert(name, Value::Refused(already_reported()));
            }
        }
        self.line_start = self.statements.len();
        self.depth -= 1;
    }

    /// Discards the statements that the current line has emitted so far.
    pub(super) fn drop_line(&mut self) {
        self.statements.truncate(self.line_start);
        self.spans.truncate(self.line_start);
        self.facts.forget_after(self.line_start);
        self.fresh.clear();
    }

    fn start_line(&mut self, line: &Line) {
        (self.line_start, self.site) = (self.statements.len(), line.site.clone());
    }

    fn line(&mut self, line: &Line) -> Result<()> {
        require!(self.depth <= 2 * MAX_NESTING, Limit, "calls nest more than {MAX_NESTING} deep");
        match &line.action {
            Action::Pass => {}
            Action::Evaluate(node) => self.expression_line(node)?,
            Action::Assign(targets, source) => self.assignment(targets, source)?,
            Action::Update(target, operator, source) => self.update(target, operator, source)?,
            Action::Del(targets) => targets.iter().try_for_each(|target| self.delete(target))?,
            Action::Import(imports) => imports.iter().try_for_each(|import| self.import(import))?,
            Action::Assert(condition) => self.assert(condition)?,
            Action::For(target, source) => match bounds(line) {
                Some((variable, bounds))
                    if line.site.position == self.chosen_loop
                        && self.repeat.is_none()
                        && !self.is_unrolled =>
                {
                    self.repeat(line, variable, bounds)?;
                }
                _ => self.unroll(line, target, source)?,
            },
            Action::With(context) => {
                let is_no_grad = matches!(self.evaluate(context)?, Value::Config(name, _) if &*name == "no_grad");
                require!(is_no_grad, Syntax, "`with` is supported only for `torch.no_grad()`");
                let outer = std::mem::replace(&mut self.in_no_grad, true);
                self.body(line);
                self.in_no_grad = outer;
            }
            Action::If(condition) => {
                if self.runs(condition, &line.body)? {
                    self.body(line);
                }
            }
            Action::Def(name) => {
                require_free(name)?;
                self.uncalled.insert(name.clone(), line.site.position);
                self.keep(name, Value::Function(line.body.clone(), self.locals.len()))?;
            }
            Action::Broken(mistake, _) => return Err(mistake.clone()),
        }
        let fresh = std::mem::take(&mut self.fresh);
        self.release(fresh)
    }

    /// Lowers a block's body. The temporaries of the block's header stay alive until the body ends.
    fn body(&mut self, line: &Line) {
        let fresh = std::mem::take(&mut self.fresh);
        self.block(&line.body);
        (self.fresh, self.site) = (fresh, line.site.clone());
    }

    /// Lowers the body of a function that was defined inside `depth` others. All names share one table, so a
    /// local variable poisons the outer one that it hides.
    fn call_function(&mut self, name: &Name, body: &[Line], depth: usize) -> Result<()> {
        self.add_size(body.iter().map(|line| line.site.bytes.len()).sum())?;
        self.uncalled.remove(name);
        let locals: Vec<_> = body.iter().flat_map(Line::assigned).collect();
        for hidden in self.locals.iter().skip(depth).flatten() {
            let is_read = !locals.contains(hidden) && body.iter().any(|line| line.reads(hidden));
            require!(
                !is_read,
                Syntax,
                "`{hidden}` is not supported in `{name}`, since its caller has a local variable of that name"
            );
        }
        locals.iter().try_for_each(|local| self.unbind(local))?;
        self.locals.push(locals.clone());
        self.block(body);
        self.locals.pop();
        for local in locals {
            let mistake = problem!(
                Syntax,
                "`{local}` is not supported here, since it is a local variable of `{name}`"
            );
            self.names.insert(local, Value::Refused(mistake));
        }
        Ok(())
    }

    fn expression_line(&mut self, node: &Node) -> Result<()> {
        if let Form::Call(callee, items) = &node.form
            && let Some((name, Value::Function(body, depth))) =
                callee.word().and_then(|word| self.names.get_key_value(word))
            && items.is_empty()
            && self.step().is_none()
        {
            return self.call_function(&name.clone(), &body.clone(), *depth);
        }
        let value = self.evaluate(node).map(|value| self.as_plain_statement(node, value))?;
        if let Value::Word(word) = &value {
            return Err(self.undefined(word));
        }
        // A result that nothing reads needs no name.
        if let (Some(name), Some(producer)) = (value.name(), self.producer(&value))
            && self.statements[self.line_start..].iter().all(|statement| {
                statement.arguments.iter().all(|argument| !argument.value.mentions(name))
            })
            && !self.facts.is_about(name, self.line_start)
        {
            self.statements[producer].target = None;
            self.fresh.retain(|own| own != name);
        }
        Ok(())
    }

    fn delete(&mut self, target: &Node) -> Result<()> {
        self.site = target.site.clone();
        let locate = |mistake: crate::Diagnostic| mistake.at(target.start);
        let name = target.word().ok_or_else(|| locate(problem!(Syntax, "`del` takes names")))?;
        require_free(name).map_err(locate)?;
        if let Some(Value::Refused(mistake)) = self.names.get(name) {
            return Err(locate(mistake.clone()));
        }
        let is_variable = self.step().is_some_and(|step| step.variable == &**name);
        if is_variable || !self.names.contains_key(name) {
            // The name cannot be deleted. Emit the `del` anyway, so that validation reports it.
            return self.push(Statement::new(Op::Del).arg(name));
        }
        self.unbind(name)
    }

    fn import(&mut self, Import { name, package, module, member }: &Import) -> Result<()> {
        let value = match &**package {
            _ if require_free(name).is_err() => return Ok(()),
            "torch" | "math" => self.member(module, member).unwrap_or_else(Value::Refused),
            _ if ENVIRONMENT.contains(&&**package) => Value::environment(&format!("`{package}`")),
            _ => Value::Refused(problem!(
                Syntax,
                "`{name}` is from `{package}`, which is not supported"
            )),
        };
        self.unbind(name)?;
        self.names.insert(name.clone(), value);
        Ok(())
    }

    fn unroll(&mut self, line: &Line, target: &Node, source: &Node) -> Result<()> {
        // `source` stays alive, so that a `+=` on it in the body finds the list shared.
        let source = self.evaluate(source)?;
        let is_lazy = matches!(source, Value::List(_, Sequence::Generator));
        require!(!is_lazy, Syntax, "a loop over a generator is not supported; make it a list");
        let (items, assigned) = (self.items(source.clone())?, line.assigned());
        if let Some(name) =
            items.iter().skip(1).flat_map(Value::held).find(|held| assigned.contains(held))
        {
            return Err(problem!(
                Syntax,
                "assigning `{name}` is not supported in a loop that has it among its items"
            ));
        }
        // The iterable's temporaries are released after the loop, so names that refer to them are then invalid.
        let fresh = std::mem::take(&mut self.fresh);
        let outer = std::mem::replace(&mut self.is_unrolled, true);
        let passes = items.into_iter().try_for_each(|item| {
            self.add_size(line.site.bytes.len())?;
            self.unpack(target, item, &mut |this, name, value| match this.step() {
                Some(step) if step.variable == &**name => this.assign(name, value),
                _ if value.name() == Some(name) => Ok(()),
                _ => this.keep(name, value),
            })?;
            self.body(line);
            Ok(())
        });
        self.is_unrolled = outer;
        fresh.iter().for_each(|name| self.invalidate_aliases(name));
        self.fresh.extend(fresh);
        passes
    }

    fn repeat(&mut self, line: &Line, variable: &Name, bounds: &[Item]) -> Result<()> {
        require_free(variable)?;
        let bounds: Vec<_> =
            self.arguments(bounds)?.0.into_iter().map(|given| given.value).collect();
        let (start, count, stride) = range(&bounds)?;
        let is_plain = self.dialect == Dialect::Plain;
        if count == 0 && !is_plain {
            return Ok(());
        }
        let mut value = Value::from(variable);
        for (operator, operand, neutral) in [("*", stride, 1), ("+", start, 0)] {
            if operand != neutral {
                value = arithmetic(&value, operator, &operand.into())?;
            }
        }
        let assigned: Vec<_> = line.body.iter().flat_map(Line::assigned).collect();
        for name in assigned.iter().chain([variable]) {
            self.materialize(name)?;
            self.materialize_aliases(name)?;
        }
        for name in &assigned {
            if self.is_live(name) {
                self.invalidate_aliases(name);
            } else if let Some(carried) =
                self.names.get_mut(name).filter(|value| !matches!(value, Value::Refused(_)))
            {
                let is_shared = carried.is_list_shared_beyond(1);
                let holds_tensors = carried.held().next().is_some();
                let origin =
                    if is_shared || holds_tensors { Origin::Program } else { Origin::Immutable };
                *carried =
                    Value::opaque(&format!("`{name}`, a constant that the loop changes,"), origin);
            }
        }
        for (name, value) in &mut self.names {
            if value.nodes().into_iter().any(Value::is_iterator) {
                *value = used_up(name);
            }
        }
        if !is_plain {
            self.unbind(variable)?;
        }
        let readable: Vec<_> = self
            .names
            .keys()
            .filter(|name| self.is_live(name) || self.aliases.contains(*name))
            .cloned()
            .collect();
        let fresh = std::mem::take(&mut self.fresh);
        self.release(fresh)?;

        let is_hidden = self.is_live(variable);
        let hidden = self.names.insert(variable.clone(), value);
        let start = self.statements.len();
        self.repeat = Some(LoopSpan { variable: variable.clone(), count, start, end: None });
        self.sharding.enter_loop();
        self.layers.enter_loop();
        self.body(line);
        self.repeat.iter_mut().for_each(|repeat| repeat.end = Some(self.statements.len()));

        let last = Expr::from(count.saturating_sub(1) as usize);
        self.names.values_mut().for_each(|value| value.replace(variable, &last));
        // In a plain program the loop variable may shadow a tensor, which is visible again after the loop.
        if is_hidden {
            self.restore(variable.clone(), hidden);
        }
        // The body is lowered once, so a name that its end poisons was still read at its start.
        for name in readable {
            if let Some(Value::Refused(mistake)) = self.names.get(&name)
                && self.mistakes.is_empty()
                && line.body.iter().any(|line| line.reads(&name))
            {
                return Err(mistake.clone());
            }
        }
        self.sharding.leave_loop(variable, &last)
    }
}
