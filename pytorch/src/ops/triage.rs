//! Confirms and shrinks failing cases, and groups them into one finding for each root cause.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardcheck_report::{ReportedFinding, Repro, Root};
use shardcheck_verify::finding::Finding;

use super::case::{Case, Form};
use super::repro;
use super::results::Input;
use super::runner::{Halt, Outcome, Refusal, Runner, Symptom, Wrong};
use super::shrink::shrink;

const MAX_SHRINK_TIME: Duration = Duration::from_secs(15);

/// A confirmed fault, with its smallest case.
#[derive(Clone)]
pub struct Found {
    pub case: Case,
    pub finding: Finding,
    pub repro: Repro,
    /// The database's names of all ops that show the fault. The case is of the first.
    pub ops: Vec<String>,
    /// How many cases showed it.
    pub hits: u64,
}

/// What all workers have learned about one PyTorch.
#[derive(Default)]
pub struct Triage(Mutex<Learned>);

#[derive(Default)]
struct Learned {
    found: Vec<Found>,
    /// Each root cause so far, with the index in `found` of the finding that it shrank to.
    roots: Vec<(Root, usize)>,
    /// The smallest cases of earlier runs.
    recalled: Vec<(Root, Case)>,
    /// What real ranks did in a case where the simulation raised, kept if it should hold for similar
    /// cases.
    errors: BTreeMap<ErrorKey, Outcome>,
    /// The ops and root causes that failed once, but not in fresh processes.
    unconfirmed: BTreeSet<(String, Root)>,
}

/// An op, its error in the simulation, and what else decides whether all real ranks raise it.
type ErrorKey = (String, String, Form, Vec<Input>);

fn root_of(case: &Case, wrong: &Wrong) -> Root {
    let words = case.inputs().into_iter().filter_map(|input| match input {
        Input::Even => Some("-shard"),
        Input::Uneven => Some("-uneven"),
        Input::Empty => Some("-empty"),
        Input::Partial => Some("-partial"),
        _ => None,
    });
    match &wrong.blamed {
        _ if wrong.symptom == Symptom::Refusal => Root::of_refusal(&wrong.message),
        Some(blamed) => blamed.root(),
        // Every `aten` op was right, so the fault lies between them.
        None => Root::from(case.op().trim_matches('_').to_owned() + &words.collect::<String>()),
    }
}

impl Triage {
    pub fn recalling(findings: &[ReportedFinding]) -> Self {
        let read = |finding: &ReportedFinding| {
            Some((finding.root.clone()?, Case::parse(&finding.case.as_ref()?.program).ok()?))
        };
        Self(Mutex::new(Learned {
            recalled: findings.iter().filter_map(read).collect(),
            ..Learned::default()
        }))
    }

    /// The case that an earlier run found for this root cause, if it still fails.
    fn recall(&self, runner: &mut Runner<'_>, root: &Root) -> Result<Option<(Case, Wrong)>, Halt> {
        let recalled =
            self.learned().recalled.iter().find(|(earlier, _)| earlier.covers(root)).cloned();
        let Some((_, case)) = recalled else { return Ok(None) };
        Ok(match runner.blamed(&case)? {
            Outcome::Wrong(wrong) => Some((case, *wrong)),
            _ => None,
        })
    }

    fn learned(&self) -> MutexGuard<'_, Learned> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn found(&self) -> Vec<Found> {
        self.learned().found.clone()
    }

    pub fn unconfirmed(&self) -> u64 {
        self.learned().unconfirmed.len() as u64
    }

    /// Runs a case as cheaply as possible. The simulation is trusted when it passes or a sharding rule
    /// refuses, and otherwise real ranks decide.
    pub fn examine(&self, runner: &mut Runner<'_>, op: &str, case: &Case) -> Result<Outcome, Halt> {
        let reason = match runner.simulated(case)? {
            None | Some(Outcome::Wrong(_)) => return runner.real(case),
            Some(Outcome::Refused(Refusal { reason, is_of_rule: false })) => reason,
            Some(outcome) => return Ok(outcome),
        };
        let is_unequal = |input: &Input| matches!(input, Input::Uneven | Input::Empty);
        let key = (
            op.to_owned(),
            reason,
            case.form,
            case.inputs().into_iter().filter(is_unequal).collect(),
        );
        if let Some(outcome) = self.learned().errors.get(&key) {
            return Ok(outcome.clone());
        }
        let outcome = runner.real(case)?;
        let recurs = match &outcome {
            Outcome::Refused(refusal) => refusal.reason == key.1,
            Outcome::Wrong(wrong) => wrong.symptom == Symptom::Divergence,
            _ => false,
        };
        if recurs {
            self.learned().errors.insert(key, outcome.clone());
        }
        Ok(outcome)
    }

    /// The finding that a failing case belongs to, or `None` if it passes in fresh processes.
    /// `announce` gets each new finding, and shrinking only takes cases that `keeps` allows.
    pub fn file(
        &self,
        runner: &mut Runner<'_>,
        (op, case, wrong): (&str, &Case, &Wrong),
        mut keeps: impl FnMut(&Case) -> bool,
        announce: &(dyn Fn(&Found) + Sync),
    ) -> Result<Option<Found>, Halt> {
        let met = (op.to_owned(), root_of(case, wrong));
        let known = self.learned().explain(&met.1);
        match known {
            Some(at) if self.learned().found[at].ops.contains(&met.0) => {
                return Ok(Some(self.learned().add(at, op)));
            }
            _ if self.learned().unconfirmed.contains(&met) => return Ok(None),
            _ => {}
        }
        // Confirm in fresh processes, since reused ones may have cached something from another case.
        let found = match (runner.fresh(case)?, known) {
            (Outcome::Wrong(_), Some(at)) => return Ok(Some(self.learned().add(at, op))),
            (Outcome::Wrong(wrong), None) => {
                let (small, small_wrong) = match self.recall(runner, &met.1)? {
                    Some(recalled) => recalled,
                    None => smallest(runner, (case, &wrong), &mut keeps)?,
                };
                match confirmed(runner, op, &small, &small_wrong)? {
                    None => confirmed(runner, op, case, &wrong)?,
                    found => found,
                }
            }
            _ => None,
        };
        let mut learned = self.learned();
        let Some((root, found)) = found else {
            learned.unconfirmed.insert(met);
            return Ok(None);
        };
        let at = learned.explain(&root).unwrap_or_else(|| {
            announce(&found);
            learned.enter(&root, found)
        });
        learned.roots.extend([(root, at), (met.1, at)]);
        Ok(Some(learned.add(at, op)))
    }
}

impl Learned {
    fn explain(&self, root: &Root) -> Option<usize> {
        self.roots.iter().find(|(known, _)| known.covers(root)).map(|&(_, at)| at)
    }

    /// Adds a finding and gives its index. If it is a more general form of an earlier one, it replaces
    /// that one and keeps its cause among the `forms`.
    fn enter(&mut self, root: &Root, mut found: Found) -> usize {
        let is_narrower = |Found { finding, .. }: &Found| {
            finding.root.as_ref().is_some_and(|earlier| root.covers(earlier))
                && finding.kind == found.finding.kind
        };
        let Some(at) = self.found.iter().position(is_narrower) else {
            self.found.push(found);
            return self.found.len() - 1;
        };
        let Found { finding, ops, hits, .. } = &self.found[at];
        found.hits += hits;
        found.finding.forms.extend(finding.forms.iter().chain([&finding.cause]).cloned());
        let listed = found.ops.clone();
        found.ops.extend(ops.iter().filter(|op| !listed.contains(op)).cloned());
        self.found[at] = found;
        at
    }

    fn add(&mut self, at: usize, op: &str) -> Found {
        let found = &mut self.found[at];
        found.hits += 1;
        if found.ops.iter().all(|known| known != op) {
            found.ops.push(op.to_owned());
        }
        found.clone()
    }
}

/// Shrinks a case. A smaller one must fail in the same op, and need no trait of placement that the
/// larger one lacked. It must not bring a warning, for which a maintainer would dismiss it.
fn smallest(
    runner: &mut Runner<'_>,
    (case, wrong): (&Case, &Wrong),
    keeps: &mut impl FnMut(&Case) -> bool,
) -> Result<(Case, Wrong), Halt> {
    let (start, mut best, mut halt) = (Instant::now(), wrong.clone(), None);
    let mut root = root_of(case, wrong);
    let small = shrink(case.clone(), |candidate| {
        let outcome = (start.elapsed() < MAX_SHRINK_TIME).then(|| runner.blamed(candidate))?;
        let Outcome::Wrong(found) = outcome.map_err(|reason| halt = Some(reason)).ok()? else {
            return Some(false);
        };
        let smaller_root = root_of(candidate, &found);
        let holds = smaller_root.covers(&root)
            && found.is_loud() == best.is_loud()
            && (best.is_warned || !found.is_warned)
            && keeps(candidate);
        if holds {
            (root, best) = (smaller_root, *found);
        }
        Some(holds)
    });
    halt.map_or(Ok((small, best)), Err)
}

/// The finding for a case, if its `repro.py` fails in fresh processes without any instrumentation.
pub fn confirmed(
    runner: &Runner<'_>,
    op: &str,
    case: &Case,
    wrong: &Wrong,
) -> Result<Option<(Root, Found)>, Halt> {
    let root = root_of(case, wrong);
    let mut finding = describe(op, case, wrong);
    finding.evidence = format!("{finding}\n{case}");
    let repro = repro::confirmed(runner, case, wrong, &finding)?;
    finding.name_known_fault(Some(&runner.interpreter.release));
    let found =
        |repro| Found { case: case.clone(), finding, repro, ops: vec![op.to_owned()], hits: 0 };
    Ok(repro.map(found).map(|found| (root, found)))
}

pub fn describe(op: &str, case: &Case, wrong: &Wrong) -> Finding {
    let (root, kind) = (root_of(case, wrong), wrong.kind());
    let (class, message) = match wrong.symptom {
        Symptom::Refusal => ("refused".to_owned(), format!("{op} is now refused")),
        Symptom::Divergence => (kind.to_string(), format!("the ranks diverge in {op}")),
        Symptom::Death => (kind.to_string(), format!("a rank dies in {op}")),
        _ => (kind.to_string(), format!("{} of {op} differs from plain PyTorch's", wrong.subject)),
    };
    let mut finding = *Finding::new(kind, message).note(&wrong.message);
    (finding.cause, finding.operands) = (format!("{class}-{root}"), case.operands());
    wrong.blamed.iter().for_each(|blamed| finding.blame(blamed.clone()));
    (finding.root, finding.subject) = (Some(root), Some(format!("`{op}`")));
    finding
}
