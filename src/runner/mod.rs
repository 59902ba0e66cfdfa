//! The ways to run a program on a target, and the session that they share.

pub mod bench;
pub mod compare;
pub mod soak;
pub mod timeline;
pub mod trail;

use std::sync::Arc;

use shardcheck_model::{Checker, Diagnostic, Instruction, Program, Statement, Step};

use crate::Options;
use crate::finding::Finding;
use crate::oracle::{containment, crash, divergence, rejection, teardown};
use crate::target::{
    Data, Exit, FailureKind, Halted, Mishap, Ranks, Request, Response, Schedule, Setup, Target,
    Work,
};

/// Why a run ended early.
#[derive(Clone, Debug)]
pub enum Stop {
    Finding(Box<Finding>),
    Invalid(Diagnostic),
    Unchecked(String),
    Refused(String),
    /// A rank ended. Outside a session, that is the due result of a [`Mishap`].
    Halted,
}

impl From<Box<Finding>> for Stop {
    fn from(finding: Box<Finding>) -> Self {
        Self::Finding(finding)
    }
}

impl From<Diagnostic> for Stop {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Invalid(diagnostic)
    }
}

impl From<Halted> for Stop {
    fn from(Halted: Halted) -> Self {
        Self::Halted
    }
}

/// A program about to be run.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub program: &'a Program,
    pub options: &'a Options,
    pub schedule: Schedule,
    pub mishap: Option<Mishap>,
}

/// The statement that is running.
#[derive(Clone, Copy)]
struct Place<'a> {
    statement: &'a Statement,
    step: Option<u64>,
}

/// A program on running ranks.
pub struct Session<'a, 'r> {
    pub program: &'a Program,
    pub options: &'a Options,
    /// Those of the statement that ended the run.
    pub operands: Vec<String>,
    ranks: &'r mut dyn Ranks,
    place: Option<Place<'a>>,
}

impl<'a> Launch<'a> {
    pub fn new(program: &'a Program, options: &'a Options) -> Self {
        Self { program, options, schedule: Schedule::Seeded(options.seed), mishap: None }
    }

    /// Runs `body` with the ranks, and then judges how they ended.
    pub fn run<T: Send>(
        self,
        target: &mut dyn Target,
        mut body: impl FnMut(&mut Session<'a, '_>) -> Result<T, Stop> + Send,
    ) -> Result<(T, Vec<Exit>), Stop> {
        let Self { program, options, schedule, mishap } = self;
        let setup = Setup { mesh: &program.mesh, limits: program.limits, schedule, mishap };
        let (mut result, mut place, mut operands) = (Err(Stop::Halted), None, Vec::new());
        let exits = target.launch(&setup, &mut |ranks| {
            let mut session =
                Session { program, options, operands: Vec::new(), ranks, place: None };
            result = body(&mut session);
            (place, operands) = (session.place, session.operands);
        });
        let locate = |mut finding: Box<Finding>| {
            finding.operands.clone_from(&operands);
            locate(finding, program, place)
        };
        match result {
            Err(Stop::Finding(finding)) => return Err(locate(finding).into()),
            Err(stop @ (Stop::Invalid(_) | Stop::Unchecked(_) | Stop::Refused(_))) => {
                return Err(stop);
            }
            Ok(_) | Err(Stop::Halted) => {}
        }
        let lacks: &[_] = match mishap {
            Some(Mishap::Memory { .. }) => &[FailureKind::Unavailable],
            _ => &[FailureKind::Unavailable, FailureKind::OutOfMemory],
        };
        if let Some((_, failure)) = Exit::first(&exits, lacks) {
            return Err(Stop::Unchecked(failure.message.clone()));
        }
        if let Some((_, failure)) = Exit::first(&exits, &[FailureKind::Declined]) {
            let op = place.map(|place| format!("{}: ", place.statement.op.name()));
            return Err(Stop::Refused(op.unwrap_or_default() + &failure.message));
        }
        if let Some(mishap) = mishap {
            containment::check(mishap, &exits).map_err(locate)?;
        } else {
            crash::check_exits(&exits)
                .and_then(|()| divergence::check_exits(&exits))
                .map_err(locate)?;
            teardown::check(&exits)?;
        }
        Ok((result?, exits))
    }
}

fn locate(mut finding: Box<Finding>, program: &Program, place: Option<Place<'_>>) -> Box<Finding> {
    let Some(Place { statement, step }) = place else { return finding.about("launch") };
    finding.statement = index_of(statement, program);
    finding.step = step;
    finding.about(statement.op.name())
}

fn index_of(statement: &Statement, program: &Program) -> Option<usize> {
    program.statements().position(|each| std::ptr::eq(each, statement))
}

impl<'a> Session<'a, '_> {
    /// Moves on to a statement.
    pub fn bind(
        &mut self,
        statement: &'a Statement,
        step: Option<Step<'_>>,
    ) -> Result<Instruction, Stop> {
        if self.options.interrupt.is_raised() {
            return Err(Stop::Unchecked("interrupted".to_owned()));
        }
        self.place = Some(Place { statement, step: step.map(|step| step.index) });
        Ok(statement.bind(step, self.options.seed)?)
    }

    /// Moves on to a statement that the checker must accept, and makes its inputs.
    pub fn prepare(
        &mut self,
        checker: &mut Checker,
        statement: &'a Statement,
        step: Option<Step<'_>>,
    ) -> Result<Work, Stop> {
        let instruction = self.bind(statement, step)?;
        checker.apply(&instruction)?;
        Ok(Work::new(instruction, checker.mesh())?)
    }

    /// Gives a finding the current statement as its place.
    pub fn locate(&self, finding: Box<Finding>) -> Box<Finding> {
        locate(finding, self.program, self.place)
    }

    /// Ends the run with a finding that does not belong to the current statement.
    pub fn conclude(&mut self, finding: Box<Finding>) -> Stop {
        self.place = None;
        finding.into()
    }

    /// Runs work that the model accepts.
    pub fn execute(&mut self, request: &Arc<Request>) -> Result<&mut Response, Stop> {
        let response = self.ranks.request(request)?;
        divergence::check_replies(&response.replies)?;
        crash::check_replies(&response.replies)?;
        Ok(response)
    }

    /// Tries an instruction that the model refuses, if the options ask for that. `request` says what
    /// else to report.
    pub fn attempt(
        &mut self,
        instruction: Instruction,
        mistake: Diagnostic,
        request: Request,
    ) -> Result<&mut Response, Stop> {
        if !(self.options.ill_shaped && mistake.cause.binds_runtimes()) {
            return Err(mistake.into());
        }
        let work = vec![Work { instruction, data: Data::None }];
        let response = self.ranks.request(&Arc::new(Request { work, attempt: true, ..request }))?;
        rejection::check(&mistake, &response.replies)?;
        Ok(response)
    }
}
