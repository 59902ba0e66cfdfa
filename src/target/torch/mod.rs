//! PyTorch as a target: a process for each rank, which runs each instruction as a line of Python.

mod interpreter;
mod message;
mod settings;
pub mod translate;
mod wire;
mod world;

use std::sync::Arc;
use std::time::Duration;

use shardcheck_model::{Family, Mesh, Program};

pub use settings::{Earlier, Torch};

use super::{
    Drive, Exit, Failure, FailureKind, Halted, Ranks, Reply, Request, Response, Setup, Sighting,
    Target,
};
use crate::Interrupt;
use message::{Answer, Meta, Question, Start};
use settings::Used;
use translate::{Translator, Values};
use world::{Breakdown, Patience, World};

/// PyTorch's caches have no limit, and a finding's history should stay short.
const MAX_PROGRAMS_PER_WORLD: usize = 400;

/// Which processes a program gets.
pub enum Processes {
    /// New ones, which end with it.
    Fresh,
    /// Any that are idle, whose caches are warm. They add this program to their history.
    Reused(Arc<Program>),
}

pub struct TorchTarget {
    torch: Torch,
    interrupt: Interrupt,
    processes: Processes,
    /// What the last program's processes had run before it.
    pub history: Vec<Earlier>,
}

/// A program on a world.
struct Run<'a> {
    world: &'a World,
    mesh: &'a Mesh,
    interrupt: &'a Interrupt,
    patience: Patience,
    translator: Translator,
    start: Option<Start>,
    response: Response,
    instructions: usize,
    ended: Option<Breakdown>,
    /// Whether the ranks may be left in the middle of something.
    is_spoiled: bool,
}

impl TorchTarget {
    pub fn new(torch: Torch, interrupt: Interrupt, processes: Processes) -> Self {
        Self { torch, interrupt, processes, history: Vec::new() }
    }

    /// NCCL spins where gloo waits. On the CPU a busy rank is merely slow.
    fn patience(&self) -> Patience {
        match self.processes {
            _ if self.torch.on_gpu => Patience::Line(60.0, FailureKind::Divergence),
            Processes::Fresh => Patience::Line(300.0, FailureKind::Declined),
            Processes::Reused(_) => Patience::Line(5.0, FailureKind::Declined),
        }
    }

    fn world(&self, ranks: usize) -> Result<Used, Breakdown> {
        let reuses = matches!(self.processes, Processes::Reused(_));
        if let Some(used) = reuses.then(|| self.torch.take_idle(ranks)).flatten() {
            return Ok(used);
        }
        let unavailable = |message| (0, Failure { kind: FailureKind::Unavailable, message });
        let world =
            World::start(self.torch.interpreter().map_err(unavailable)?, ranks, &self.interrupt)?;
        Ok(Used { world, history: Vec::new() })
    }

    /// Whether these lines raise on some rank, or end in a hang or a death.
    pub fn fails(&self, mesh: &Mesh, lines: &[String]) -> bool {
        let start = Start::of(mesh, false);
        let question = Question { program: Some(&start), lines, ..Question::default() };
        let answers = self.world(mesh.ranks()).and_then(|Used { world, .. }| {
            (0..world.ranks()).try_for_each(|rank| world.ask(rank, &question, &[]))?;
            world.answers(&self.interrupt, self.patience())
        });
        match answers {
            Ok(answers) => answers.iter().any(|answer| answer.error.is_some()),
            Err((_, failure)) => {
                !matches!(failure.kind, FailureKind::Unavailable | FailureKind::Declined)
            }
        }
    }

    fn run(&mut self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Result<(), Breakdown> {
        let (mesh, is_plain) = (setup.mesh, self.torch.is_plain);
        let mut used = self.world(if is_plain { 1 } else { mesh.ranks() })?;
        let mut run = Run {
            world: &used.world,
            mesh,
            interrupt: &self.interrupt,
            patience: self.patience(),
            translator: Translator::new(mesh, Values::Given, is_plain),
            start: Some(Start::of(mesh, is_plain)),
            response: Response::default(),
            instructions: 0,
            ended: None,
            is_spoiled: false,
        };
        drive(&mut run);
        let Run { instructions, ended, is_spoiled, .. } = run;
        self.history.clone_from(&used.history);
        let is_worn = used.history.len() >= MAX_PROGRAMS_PER_WORLD;
        if let (Processes::Reused(program), false) = (&self.processes, is_spoiled || is_worn) {
            used.history.push((Arc::clone(program), if is_plain { 0 } else { instructions }));
            self.torch.put_idle(used);
        }
        ended.map_or(Ok(()), Err)
    }
}

impl Target for TorchTarget {
    fn launch(&mut self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        let mut exits = vec![Exit::default(); setup.mesh.ranks()];
        if let Err((rank, failure)) = self.run(setup, drive) {
            exits[rank].failure = Some(failure);
        }
        exits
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
}

fn declined(message: impl Into<String>) -> Breakdown {
    (0, Failure { kind: FailureKind::Declined, message: message.into() })
}

impl Run<'_> {
    fn serve(&mut self, request: &Request) -> Result<Vec<Reply>, Breakdown> {
        if request.attempt {
            return Err(declined("ill-shaped statements are not tried on PyTorch"));
        }
        let mut lines = Vec::new();
        for work in &request.work {
            lines.extend(self.translator.translate(work, None).map_err(declined)?);
        }
        let subjects: Vec<_> =
            request.subjects.iter().map(|it| self.translator.subject(it)).collect();
        self.is_spoiled = true;
        let answers = self.exchange(request, &lines, &subjects)?;
        // FSDP and autograd keep state across a pass, and an op keeps none.
        self.is_spoiled = answers.iter().any(|answer| answer.error.is_some())
            && request.work.iter().any(|work| work.instruction.op.family() == Family::Training);
        raised_by_all(&answers).map_or(Ok(()), Err)?;
        self.instructions += request.work.len();
        // On whole tensors, one process stands for all ranks.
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
            // A tensor is one for all ranks, or one for each.
            let own = given.iter().map(|parts| &parts[rank % parts.len()]);
            let question = Question {
                program: start.as_ref(),
                given: own.clone().map(Meta::of).collect(),
                lines,
                subjects: &subjects,
                timed: request.wants_time,
                probe: request.probe,
            };
            self.world.ask(rank, &question, &own.map(|it| &it.values[..]).collect::<Vec<_>>())?;
        }
        let is_probe = request.work.is_empty();
        self.world.answers(self.interrupt, if is_probe { Patience::Endless } else { self.patience })
    }

    fn reply(
        &self,
        rank: usize,
        answer: &Answer,
        subjects: &[Option<String>],
    ) -> Result<Reply, Breakdown> {
        let (mut elements, mut seen) = (&answer.elements[..], answer.sightings.iter());
        let sighting = |subject: &Option<String>| match subject.as_ref().map(|_| seen.next()) {
            None => Ok(Sighting::Deferred),
            Some(Some(Some(seen))) => {
                seen.shard(self.mesh, rank, &mut elements).map(Sighting::Held)
            }
            Some(_) => Ok(Sighting::Absent),
        };
        let sightings: Result<_, _> = subjects.iter().map(sighting).collect();
        Ok(Reply {
            rejection: answer.error.as_ref().map(|raised| raised.message()),
            sightings: sightings
                .map_err(|message| (rank, Failure { kind: FailureKind::Error, message }))?,
            elapsed: Duration::try_from_secs_f64(answer.seconds).unwrap_or_default(),
            counts: answer.counts.clone(),
            explanation: answer.explanation.clone().map(Box::new),
            ..Reply::default()
        })
    }
}

/// It is a refusal only if every rank declined.
fn raised_by_all(answers: &[Answer]) -> Option<Breakdown> {
    let raised: Vec<_> =
        answers.iter().map(|answer| answer.error.as_ref()).collect::<Option<_>>()?;
    let Some(rank) = raised.iter().position(|each| each.refusal.is_none()) else {
        return raised[0].refusal.clone().map(declined);
    };
    let kind =
        if raised[rank].is_out_of_memory { FailureKind::OutOfMemory } else { FailureKind::Error };
    Some((rank, Failure { kind, message: raised[rank].message() }))
}
