//! The ways to run a program on a target, and the session that they share.

pub mod against_model;
pub mod op_history;
pub mod timed;

use std::sync::Arc;

use shardcheck_model::{Checker, Diagnostic, Instruction, Program, Statement, Step};
use shardcheck_report::base::interrupt::Interrupt;

use crate::Extras;
use crate::contract::{
    Capabilities, Data, Exit, FailureKind, Halted, InjectedFailure, Ranks, Reply, Request,
    Response, Schedule, Setup, Target, Work,
};
use crate::finding::{Case, Finding, Verdict};
use crate::oracle::{containment, crash, divergence, rejection, teardown};

/// A target, and how programs are run on it. [`Settings`](crate::Settings) describes the fields.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub target: &'a dyn Target,
    pub capabilities: &'a Capabilities,
    pub seed: u64,
    pub threads: bool,
    pub ill_shaped: bool,
    pub extras: Extras,
    pub interrupt: &'a Interrupt,
}

impl Context<'_> {
    pub fn case(self, program: Program, finding: Finding) -> Case {
        let Self { seed, ill_shaped, .. } = self;
        Case { program, finding, seed, ill_shaped, repro: None, measured: None }
    }
}

/// Why a run ended early.
#[derive(Clone, Debug)]
pub enum Stop {
    Finding(Box<Finding>),
    Invalid(Diagnostic),
    Unchecked(String),
    Refused(String),
    /// A rank ended. [`Launch::run`] returns this only as the expected result of an
    /// [`InjectedFailure`].
    Halted,
    /// Only some ranks skipped these layers. [`Launch::run`] returns this only if the target
    /// reported that, as it must.
    Diverged(Vec<i64>),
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

impl From<Stop> for Verdict {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Finding(finding) => Self::Fail(finding),
            Stop::Invalid(diagnostic) => Self::Invalid(diagnostic),
            Stop::Unchecked(reason) => Self::Unchecked(reason),
            Stop::Refused(reason) => Self::Refused(reason),
            Stop::Halted => Self::Unchecked("the ranks ended without saying why".to_owned()),
            Stop::Diverged(_) => Self::Pass,
        }
    }
}

/// A program about to be run.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub program: &'a Program,
    pub context: Context<'a>,
    pub schedule: Schedule,
    pub injected: Option<InjectedFailure>,
    /// As in [`Setup`].
    pub reuse: Option<&'a Arc<Program>>,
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
    pub context: Context<'a>,
    /// The operands of the statement that ended the run.
    pub operands: Vec<String>,
    pub ranks: &'r mut dyn Ranks,
    place: Option<Place<'a>>,
}

impl<'a> Launch<'a> {
    pub fn new(program: &'a Program, context: Context<'a>) -> Self {
        let schedule = Schedule::Seeded(context.seed);
        Self { program, context, schedule, injected: None, reuse: None }
    }

    /// Runs `body` with the ranks, and then judges how they ended.
    pub fn run<T: Send>(
        self,
        mut body: impl FnMut(&mut Session<'a, '_>) -> Result<T, Stop> + Send,
    ) -> Result<(T, Vec<Exit>), Stop> {
        let Self { program, context, schedule, injected, reuse } = self;
        let Context { target, capabilities, interrupt, .. } = context;
        if let Some(lack) = capabilities.language.lack(program) {
            return Err(Stop::Refused(format!("{} has no {lack}", capabilities.name)));
        }
        let (mesh, limits, flattened) = (&program.mesh, program.limits, &program.flattened);
        let measures_heap = capabilities.heap_sources.is_some();
        let setup =
            Setup { mesh, limits, flattened, schedule, injected, reuse, measures_heap, interrupt };
        let (mut result, mut place, mut operands) = (Err(Stop::Halted), None, Vec::new());
        let exits = target.launch(&setup, &mut |ranks| {
            let mut session =
                Session { program, context, operands: Vec::new(), ranks, place: None };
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
            Err(Stop::Diverged(skipped)) if divergence::names_any(&exits, &skipped) => {
                return Err(Stop::Diverged(skipped));
            }
            Ok(_) | Err(Stop::Halted | Stop::Diverged(_)) => {}
        }
        let lacks: &[_] = match injected {
            Some(InjectedFailure::Memory { .. }) => &[FailureKind::Unavailable],
            _ => &[FailureKind::Unavailable, FailureKind::OutOfMemory],
        };
        if let Some((_, failure)) = Exit::first(&exits, lacks) {
            return Err(Stop::Unchecked(failure.message.clone()));
        }
        if let Some((_, failure)) = Exit::first(&exits, &[FailureKind::Declined]) {
            let op = place.map(|place| format!("{}: ", place.statement.op.name()));
            return Err(Stop::Refused(op.unwrap_or_default() + &failure.message));
        }
        if let Some(injected) = injected {
            containment::check(injected, &exits).map_err(locate)?;
        } else if let Err(Stop::Diverged(_)) = result {
            return Err(locate(divergence::unnamed(&exits)).into());
        } else {
            crash::check_exits(&exits)
                .and_then(|()| divergence::check_exits(&exits))
                .map_err(locate)?;
            if capabilities.has_census {
                teardown::check(&exits)?;
            }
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
    /// Makes this the current statement, and evaluates its arguments for the step.
    pub fn bind(
        &mut self,
        statement: &'a Statement,
        step: Option<Step<'_>>,
    ) -> Result<Instruction, Stop> {
        if self.context.interrupt.is_raised() {
            return Err(Stop::Unchecked("interrupted".to_owned()));
        }
        self.place = Some(Place { statement, step: step.map(|step| step.index) });
        Ok(statement.bind(step, self.context.seed)?)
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
        let mut instructions = request.work.iter().map(|work| &work.instruction);
        let diverging = instructions.find(|instruction| {
            instruction.ranks_diverge() && !self.context.capabilities.is_reference
        });
        let response = self.ranks.request(request);
        if let Some(forward) = diverging {
            return Err(Stop::Diverged(forward.ints("skip").to_vec()));
        }
        let response = response?;
        divergence::check_replies(&response.replies)?;
        crash::check_replies(&response.replies)?;
        let is_whole = |reply: &Reply| reply.observations.len() == request.subjects.len();
        if response.replies.len() != self.program.mesh.ranks()
            || !response.replies.iter().all(is_whole)
        {
            let reason = "the target must give a reply for each rank, and in it each subject";
            return Err(Stop::Unchecked(reason.to_owned()));
        }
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
        // Ranks that take different paths may be in different collectives when they meet the mistake.
        if !(self.context.ill_shaped && mistake.cause.binds_runtimes())
            || instruction.ranks_diverge()
        {
            return Err(mistake.into());
        }
        if !self.context.capabilities.rejects_mistakes {
            let (op, name) = (instruction.op.name(), &self.context.capabilities.name);
            return Err(Stop::Refused(format!(
                "{op}: ill-shaped statements are not tried on {name}"
            )));
        }
        let work = vec![Work { instruction, data: Data::None }];
        let response = self.ranks.request(&Arc::new(Request { work, attempt: true, ..request }))?;
        rejection::check(&mistake, &response.replies)?;
        Ok(response)
    }
}
