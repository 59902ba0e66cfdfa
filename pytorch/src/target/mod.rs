//! PyTorch as a target: a process for each rank, which runs each instruction as a line of Python.

pub mod interpreter;
pub mod issue;
pub mod message;
mod pool;
mod repro;
pub mod script;
mod settings;
pub mod translate;
mod wire;
pub mod world;

use std::sync::Arc;
use std::time::Duration;

use shardcheck_model::{Allowances, Family, Mesh, Program};
use shardcheck_report::Repro;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::contract::{
    Capabilities, Drive, Earlier, Exit, Failure, FailureKind, Halted, Observation, Ranks, Reply,
    Request, Response, Setup, Target,
};
use shardcheck_verify::finding::{Blamed, Case};

use self::interpreter::Interpreter;
use self::message::{Answer, MeshSpec, Meta, Question};
use self::pool::{Pool, UsedWorld};
use self::script::{Ending, Script};
pub use self::settings::Torch;
use self::translate::{Translator, Values};
use self::world::{Breakdown, Timeout, World};

/// Ranks are replaced after this many programs: PyTorch's caches grow without limit, and a finding may
/// have to replay all that its ranks ran before.
const MAX_PROGRAMS_PER_WORLD: usize = 400;
/// One screened program in this many still uses PyTorch's fake tensors, so that their faults are not
/// missed.
const FAKE_TENSOR_PERIOD: usize = 8;
/// The most steps of a random loop. One step takes PyTorch as long as a whole program takes the native
/// runtime.
const RANDOM_LOOP_STEPS: u64 = 4;
/// The most ranks of a random program. Each rank propagates every op's sharding itself, which is most
/// of its time.
const RANDOM_RANKS: usize = 4;

/// An installed PyTorch as a target of the verifier. Its processes start when they are first needed.
pub struct TorchTarget {
    torch: Torch,
    pool: Arc<Pool>,
}

/// One program while it runs on a set of ranks.
struct Run<'a> {
    world: &'a World,
    history: &'a [Earlier],
    mesh: &'a Mesh,
    interrupt: &'a Interrupt,
    timeout: Timeout,
    screens: bool,
    translator: Translator,
    start: Option<MeshSpec>,
    response: Response,
    instructions: usize,
    ended: Option<Breakdown>,
    /// Whether the ranks may be out of step, so that they cannot be reused.
    is_dirty: bool,
    has_warned: bool,
    /// The program that really ran, if the verifier dropped some statements.
    amended: Option<Arc<Program>>,
}

impl TorchTarget {
    /// The target for this PyTorch. No process is started yet.
    pub fn new(torch: Torch) -> Self {
        Self { torch, pool: Arc::default() }
    }

    pub(crate) fn interpreter(&self) -> Result<&Arc<Interpreter>, String> {
        self.pool.interpreter(&self.torch)
    }

    /// Ranks for this mesh: idle ones if `may_reuse` and there are any, and otherwise fresh ones.
    fn world(
        &self,
        mesh: &MeshSpec,
        may_reuse: bool,
        interrupt: &Interrupt,
    ) -> Result<UsedWorld, Breakdown> {
        if let Some(used) = may_reuse.then(|| self.pool.take_idle(mesh)).flatten() {
            return Ok(used);
        }
        let unavailable = |message| (0, Failure::new(FailureKind::Unavailable, message));
        let interpreter = self.interpreter().map_err(unavailable)?;
        let world = World::start(interpreter, message::Ranks::Real(mesh.ranks()), interrupt)?;
        Ok(UsedWorld::new(world, mesh))
    }

    fn run(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Result<(), Breakdown> {
        let (Setup { mesh, flattened, interrupt, .. }, is_plain) = (*setup, self.torch.is_plain);
        let (reuse, start) = (setup.reuse, MeshSpec::of(mesh, flattened, is_plain));
        let mut used = self.world(&start, reuse.is_some(), interrupt)?;
        let mut run = Run {
            world: &used.world,
            history: &used.history,
            mesh,
            interrupt,
            timeout: Timeout::of_program(self.torch.on_gpu, setup.reuse.is_some()),
            screens: setup.reuse.is_some() && !self.torch.on_gpu,
            translator: Translator::new(mesh, Values::Given, is_plain),
            start: Some(start),
            response: Response::default(),
            instructions: 0,
            ended: None,
            is_dirty: false,
            has_warned: false,
            amended: None,
        };
        drive(&mut run);
        let Run { instructions, ended, is_dirty, amended, .. } = run;
        let is_exhausted = used.history.len() >= MAX_PROGRAMS_PER_WORLD;
        if let Some(program) = reuse.filter(|_| !is_dirty && !is_exhausted) {
            used.history.push((
                amended.unwrap_or_else(|| Arc::clone(program)),
                if is_plain { 0 } else { instructions },
            ));
            self.pool.put_idle(used, self.torch.on_gpu);
        }
        ended.map_or(Ok(()), Err)
    }
}

impl Target for TorchTarget {
    fn capabilities(&self) -> Capabilities {
        // Versions differ on the gradient of `clamp` at its bound, and DTensor leaves a bfloat16 norm
        // `Partial`, with each part rounded.
        let mut allowances = Allowances::default();
        (allowances.either_slope_at_clamp_bound, allowances.rounded_norm_parts) = (true, true);
        // On the CPU, `embedding` and `layer_norm` add up their parameters' gradients in bfloat16.
        allowances.narrow_gradient_sums = true;
        Capabilities {
            allowances,
            max_ranks: Some(RANDOM_RANKS),
            max_steps: Some(RANDOM_LOOP_STEPS),
            counts_steps: true,
            shows_parts: true,
            keeps_state: true,
            is_reference: self.torch.is_plain,
            sampled_until: Some(self.torch.cutoff_steps),
            ..Capabilities::new("PyTorch")
        }
    }

    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        let mut exits = vec![Exit::default(); setup.mesh.ranks()];
        if let Err((rank, failure)) = self.run(setup, drive) {
            exits[rank].failure = Some(failure);
        }
        exits
    }

    fn probe(&self) -> Result<Option<String>, String> {
        let manner = if self.torch.is_plain { ", on whole tensors" } else { "" };
        Ok(Some(self.interpreter()?.version.clone() + manner))
    }

    fn reference(&self) -> Option<Arc<dyn Target>> {
        Some(Arc::new(Self { torch: self.torch.clone().plain(true), pool: Arc::clone(&self.pool) }))
    }

    fn reproducer(&self, case: &Case) -> Option<Repro> {
        repro::of(case, self.interpreter().ok()?)
    }

    /// Whether the script's lines raise on some rank, or end in a hang or a death.
    fn reproduces(&self, case: &Case, interrupt: &Interrupt) -> bool {
        let run = |script: Script| script.run(self.interpreter().ok()?, interrupt).ok();
        repro::failing(case).and_then(run).is_some_and(|ending| !matches!(ending, Ending::Passed))
    }

    fn blame(&self, case: &Case, is_fresh: bool, interrupt: &Interrupt) -> Option<Blamed> {
        let script = repro::failing(case)?;
        let mut used = self.world(&script.mesh, !is_fresh, interrupt).ok()?;
        let (timeout, screens) =
            (Timeout::of_program(self.torch.on_gpu, true), !is_fresh && !self.torch.on_gpu);
        let (blamed, is_in_step) = script.blame(&used.world, interrupt, timeout, screens);
        if is_in_step {
            used.history.push((Arc::new(case.program.clone()), usize::MAX));
            self.pool.put_idle(used, self.torch.on_gpu);
        }
        blamed
    }
}

impl Ranks for Run<'_> {
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted> {
        match self.serve(request) {
            Ok(replies) => self.response.replies = replies,
            Err(breakdown) => self.ended = Some(breakdown),
        }
        if self.ended.is_some() { Err(Halted) } else { Ok(&mut self.response) }
    }

    fn history(&self) -> &[Earlier] {
        self.history
    }

    fn amend(&mut self, ran: Program) {
        self.amended = Some(Arc::new(ran));
    }

    fn has_warned(&self) -> bool {
        self.has_warned
    }
}

fn declined(message: String) -> Breakdown {
    (0, Failure::new(FailureKind::Declined, message))
}

impl Run<'_> {
    fn serve(&mut self, request: &Request) -> Result<Vec<Reply>, Breakdown> {
        let mut lines = Vec::new();
        self.translator.show(request.subjects.first());
        for work in &request.work {
            lines.extend(self.translator.translate(work, None).map_err(declined)?);
        }
        let subjects: Vec<_> =
            request.subjects.iter().map(|subject| self.translator.subject(subject)).collect();
        self.is_dirty = true;
        let answers = self.exchange(request, &lines, &subjects)?;
        // What an unfinished pass leaves in FSDP and autograd goes with the program's names. But if only some
        // ranks left it, the others may have work under way.
        let raised = answers.iter().filter(|answer| answer.error.is_some()).count();
        self.is_dirty = (1..answers.len()).contains(&raised)
            && request.work.iter().any(|work| work.instruction.op.family() == Family::Training);
        self.has_warned |= answers.iter().any(|answer| answer.warned);
        raised_by_all(&answers).map_or(Ok(()), Err)?;
        self.instructions += request.work.len();
        // With `--plain`, the one process answers for all ranks.
        let ranks = answers.iter().cycle().take(self.mesh.ranks()).enumerate();
        ranks.map(|(rank, answer)| self.reply(rank, answer, &subjects)).collect()
    }

    fn exchange(
        &mut self,
        request: &Request,
        lines: &[String],
        subjects: &[Option<String>],
    ) -> Result<Vec<Answer>, Breakdown> {
        let (start, given) = (self.start.take(), self.translator.take_given());
        let subjects: Vec<_> = subjects.iter().flatten().cloned().collect();
        for rank in 0..self.world.ranks() {
            // A given tensor is either the same for all ranks, or has one part for each.
            let local = given.iter().map(|parts| &parts[rank % parts.len()]);
            let question = Question {
                program: start.as_ref(),
                given: local.clone().map(Meta::of).collect(),
                lines,
                subjects: &subjects,
                timed: request.wants_time,
                probe: request.probe,
                screens: self.screens,
                keeps_fakes: (self.history.len() + 1).is_multiple_of(FAKE_TENSOR_PERIOD),
                ..Question::default()
            };
            self.world.ask(
                rank,
                &question,
                &local.map(|part| &part.values[..]).collect::<Vec<_>>(),
            )?;
        }
        let is_probe = request.work.is_empty();
        self.world.answers(self.interrupt, if is_probe { Timeout::Endless } else { self.timeout })
    }

    fn reply(
        &self,
        rank: usize,
        answer: &Answer,
        subjects: &[Option<String>],
    ) -> Result<Reply, Breakdown> {
        let (mut elements, mut seen) = (&answer.elements[..], answer.observations.iter());
        let observation = |subject: &Option<String>| match subject.as_ref().map(|_| seen.next()) {
            None => Ok(Observation::Deferred),
            Some(Some(Some(seen))) => {
                seen.shard(self.mesh, rank, &mut elements).map(Observation::Held)
            }
            Some(_) => Ok(Observation::Absent),
        };
        let observations: Result<_, _> = subjects.iter().map(observation).collect();
        Ok(Reply {
            rejection: answer.error.as_ref().map(|raised| raised.message()),
            rejection_place: answer.error.as_ref().and_then(|raised| raised.place.clone()),
            observations: observations
                .map_err(|message| (rank, Failure::new(FailureKind::Error, message)))?,
            elapsed: Duration::try_from_secs_f64(answer.seconds).unwrap_or_default(),
            counts: answer.counts.clone().map(Box::new),
            explanation: answer.explanation.clone().map(Box::new),
            ..Reply::default()
        })
    }
}

/// The failure, if every rank raised. It counts as a refusal only if every rank's error is one.
fn raised_by_all(answers: &[Answer]) -> Option<Breakdown> {
    let raised: Vec<_> =
        answers.iter().map(|answer| answer.error.as_ref()).collect::<Option<_>>()?;
    let Some(rank) = raised.iter().position(|each| !each.is_refusal) else {
        return Some(declined(raised[0].reason.clone()));
    };
    let kind =
        if raised[rank].is_out_of_memory { FailureKind::OutOfMemory } else { FailureKind::Error };
    Some((rank, raised[rank].failure(kind)))
}
