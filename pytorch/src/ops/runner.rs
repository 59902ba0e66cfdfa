//! The processes in which one worker runs cases: simulated ranks (`LocalTensor`) to screen them, and
//! real ranks to confirm a failure.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use shardcheck_report::Kind;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::contract::{Failure, FailureKind};
use shardcheck_verify::finding::Blamed;

use super::case::{Case, Compare};
use super::results::Input;
use crate::target::interpreter::Interpreter;
use crate::target::message::{Answer, MeshSpec, Meta, Question, Ranks};
use crate::target::translate::list;
use crate::target::world::{Breakdown, Timeout, World};

/// Ranks are replaced after this many cases, because PyTorch's caches grow without limit.
const MOST_CASES_PER_WORLD: u32 = 2_000;
/// The processor time that one case may take on the CPU.
const CPU_SECONDS: f64 = 10.0;
/// The same on GPUs, where NCCL starts slowly, and busy-waits where gloo sleeps.
const GPU_SECONDS: f64 = 30.0;

/// Why no further case can run, such as an interrupt or a Python that died.
pub type Halt = String;

#[derive(Clone, Debug)]
pub enum Outcome {
    Right,
    /// The case takes too long, or is too ill-conditioned for a verdict.
    Unjudged,
    /// Plain PyTorch rejects the call too, for this reason.
    Invalid(String),
    /// All ranks raised an error.
    Refused(Refusal),
    Wrong(Box<Wrong>),
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub reason: String,
    /// Whether a sharding rule raised it, before any rank's local shard was used. All ranks then raise
    /// alike.
    pub is_of_rule: bool,
}

/// How a case failed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Wrong {
    pub symptom: Symptom,
    /// The expression whose value is wrong, such as `y` or `a.grad`.
    pub subject: String,
    /// Whether `subject` is an operand's gradient.
    #[serde(skip)]
    pub is_gradient: bool,
    pub message: String,
    /// The size of a wrong value's error.
    pub error: f64,
    #[serde(skip)]
    pub blamed: Option<Blamed>,
    /// Whether PyTorch warned about the call.
    #[serde(skip)]
    pub is_warned: bool,
    /// The kinds of input that the case has, and the smallest case of its fault does without.
    #[serde(skip)]
    pub needless: Vec<Input>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Symptom {
    #[default]
    Value,
    /// A shape, a dtype or the number of results is wrong.
    Type,
    /// The local shards do not fit the DTensor's shape and placements.
    Parts,
    /// Replicas drew different random numbers.
    Replicas,
    /// Different shards drew the same random numbers.
    Repeats,
    /// Some ranks raised or wait, and others do not.
    Divergence,
    /// A rank's process died.
    Death,
    /// All ranks raised, where another version did not.
    Refusal,
}

/// What `trial.py` answers.
#[derive(Deserialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
enum Measured {
    Right,
    Unjudged,
    Invalid { message: String },
    Wrong(Wrong),
}

pub struct Runner<'a> {
    pub interpreter: &'a Arc<Interpreter>,
    pub interrupt: &'a Interrupt,
    /// Whether a refusal counts as a failure, as it does while `upgrade` shrinks a newly refused case.
    pub refusal_is_fault: bool,
    /// The running sets of ranks, each with the number of cases that it has run.
    worlds: BTreeMap<Ranks, (World, u32)>,
}

impl Refusal {
    pub fn as_wrong(&self, blamed: Option<Blamed>) -> Wrong {
        Wrong {
            symptom: Symptom::Refusal,
            message: self.reason.clone(),
            blamed,
            ..Wrong::default()
        }
    }
}

impl Wrong {
    pub fn is_loud(&self) -> bool {
        self.kind().is_loud()
    }

    pub fn kind(&self) -> Kind {
        match self.symptom {
            Symptom::Divergence => Kind::Divergence,
            Symptom::Death | Symptom::Refusal => Kind::Crash,
            _ if self.is_gradient => Kind::Gradient,
            Symptom::Type | Symptom::Parts | Symptom::Replicas => Kind::Metadata,
            Symptom::Value | Symptom::Repeats => Kind::Value,
        }
    }
}

impl<'a> Runner<'a> {
    pub fn new(interpreter: &'a Arc<Interpreter>, interrupt: &'a Interrupt) -> Self {
        Self { interpreter, interrupt, refusal_is_fault: false, worlds: BTreeMap::new() }
    }

    /// Runs the case on simulated ranks. Gives `None` if this PyTorch cannot simulate, or if the op is
    /// random, since the simulation has its own random numbers.
    pub fn simulated(&mut self, case: &Case) -> Result<Option<Outcome>, Halt> {
        let can = self.interpreter.simulates && case.compare != Compare::Draws;
        can.then(|| self.run(case, Ranks::Simulated(case.ranks()), false)).transpose()
    }

    /// Runs the case on real ranks. A failing case runs a second time, to find its root cause.
    pub fn real(&mut self, case: &Case) -> Result<Outcome, Halt> {
        match self.run(case, Ranks::Real(case.ranks()), false)? {
            Outcome::Wrong(wrong) if wrong.blamed.is_none() => Ok(match self.blamed(case)? {
                Outcome::Wrong(again) => {
                    Outcome::Wrong(Box::new(Wrong { blamed: again.blamed, ..*wrong }))
                }
                _ => Outcome::Wrong(wrong),
            }),
            outcome => Ok(outcome),
        }
    }

    /// Runs the case on real ranks, and compares each `aten` op with plain PyTorch to find the first
    /// wrong one.
    pub fn blamed(&mut self, case: &Case) -> Result<Outcome, Halt> {
        self.run(case, Ranks::Real(case.ranks()), true)
    }

    /// Runs the case on real ranks that have run nothing else.
    pub fn fresh(&mut self, case: &Case) -> Result<Outcome, Halt> {
        self.worlds.remove(&Ranks::Real(case.ranks()));
        self.real(case)
    }

    fn run(&mut self, case: &Case, ranks: Ranks, blames: bool) -> Result<Outcome, Halt> {
        let (world, cases) = match self.worlds.entry(ranks) {
            Entry::Occupied(used) => used.into_mut(),
            Entry::Vacant(unused) => {
                let world = World::start(self.interpreter, ranks, self.interrupt);
                unused.insert((world.map_err(|(_, failure)| failure.message)?, 0))
            }
        };
        *cases += 1;
        let tensors = || case.tensors.values();
        let task = json!({"case": {
            "code": case.lines().join("\n"),
            "subjects": case.subjects(),
            "compare": case.compare,
            "names": case.tensors.keys().collect::<Vec<_>>(),
            "at": tensors().map(|tensor| list(&tensor.at)).collect::<Vec<_>>(),
            "requires_grad": tensors().map(|tensor| tensor.requires_grad).collect::<Vec<_>>(),
        }});
        let start = MeshSpec::of_sizes(&case.mesh);
        let given = tensors().map(|tensor| Meta::new(&tensor.shape, &tensor.dtype)).collect();
        let question = Question {
            program: Some(&start),
            given,
            task: Some(task),
            blames,
            ..Question::default()
        };
        let elements: Vec<_> = tensors().map(|tensor| &tensor.values[..]).collect();
        let timeout = match self.interpreter.on_gpu {
            false => Timeout::Line(CPU_SECONDS, FailureKind::Declined),
            true => Timeout::Line(GPU_SECONDS, FailureKind::Divergence),
        };
        let answers = world.ask_all(&question, &elements, self.interrupt, timeout);
        let is_spent = answers.is_err() || *cases >= MOST_CASES_PER_WORLD;
        let outcome = match outcome(case, answers, |rank| world.blamed(rank)) {
            Ok(Outcome::Refused(refusal)) if self.refusal_is_fault => Ok(Outcome::Wrong(Box::new(
                refusal.as_wrong(world.blamed(0).and_then(Blamed::raised)),
            ))),
            outcome => outcome,
        };
        // A CUDA error can leave the context unusable, so those ranks are not reused.
        let has_failed_on_gpu = match &outcome {
            Ok(Outcome::Invalid(reason) | Outcome::Refused(Refusal { reason, .. })) => {
                self.interpreter.on_gpu && reason.contains("CUDA")
            }
            _ => false,
        };
        if is_spent || has_failed_on_gpu {
            self.worlds.remove(&ranks);
        }
        outcome
    }
}

fn outcome(
    case: &Case,
    answers: Result<Vec<Answer>, Breakdown>,
    blamed: impl Fn(usize) -> Option<Blamed>,
) -> Result<Outcome, Halt> {
    let broken = |rank, symptom, message| {
        let blamed = blamed(rank).and_then(if symptom == Symptom::Death {
            Blamed::raised
        } else {
            Blamed::diverged
        });
        Outcome::Wrong(Box::new(Wrong { symptom, message, blamed, ..Wrong::default() }))
    };
    let mut answers = match answers {
        Ok(answers) => answers,
        Err((rank, Failure { kind, message, .. })) => {
            return match kind {
                FailureKind::Unavailable => Err(message),
                FailureKind::Declined | FailureKind::OutOfMemory => Ok(Outcome::Unjudged),
                FailureKind::Error => {
                    Ok(broken(rank, Symptom::Death, format!("rank {rank}: {message}")))
                }
                FailureKind::Rejection => Ok(broken(
                    rank,
                    Symptom::Divergence,
                    format!("only rank {rank} raised {message}"),
                )),
                _ => Ok(broken(rank, Symptom::Divergence, message)),
            };
        }
    };
    let mut errors = answers
        .iter()
        .enumerate()
        .filter_map(|(rank, answer)| Some((rank, answer.error.as_ref()?)));
    if let Some((rank, raised)) = errors.next() {
        return Ok(if 1 + errors.count() == answers.len() {
            Outcome::Refused(Refusal {
                reason: raised.reason.clone(),
                is_of_rule: raised.is_of_rule,
            })
        } else {
            broken(
                rank,
                Symptom::Divergence,
                format!("only rank {rank} raised {}", raised.message()),
            )
        });
    }
    let measured = serde_json::from_value(answers[0].result.take());
    Ok(match measured.map_err(|error| format!("a rank gave no verdict: {error}"))? {
        Measured::Right => Outcome::Right,
        Measured::Unjudged => Outcome::Unjudged,
        Measured::Invalid { message } => Outcome::Invalid(message),
        Measured::Wrong(mut wrong) => {
            wrong.is_warned = answers[0].warned;
            wrong.is_gradient = case.gradients().any(|gradient| gradient == wrong.subject);
            wrong.blamed = match wrong.symptom {
                Symptom::Repeats => blamed(0).map(Blamed::repeating),
                _ => blamed(0).filter(Blamed::is_wrong),
            };
            Outcome::Wrong(Box::new(wrong))
        }
    })
}
