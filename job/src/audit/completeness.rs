//! Whether the records cover every rank and every step that was asked for. A pass needs both.

use std::collections::BTreeSet;

use super::joined::{JoinedStep, PerRank};
use super::records::{Machine, Rank};
use super::words;
use crate::launch::Exit;
use crate::run;
use shardcheck_report::base::figures::Count;

/// The job's ranks in order, or the problem if one is missing or appears twice.
pub fn ranks(machines: &[Machine]) -> Result<Vec<&Rank>, String> {
    let mut ranks: Vec<_> = machines.iter().flat_map(|machine| &machine.processes).collect();
    ranks.sort_by_key(|rank| rank.process.rank);
    let numbers: Vec<_> = ranks.iter().map(|rank| rank.process.rank).collect();
    let obstacles = run::obstacles(&run::parts(machines));
    let Some(size) = ranks.iter().map(|rank| rank.process.ranks).max() else {
        if let Some(problem) = ended_before_start(machines) {
            return Err(problem);
        }
        return Err(format!(
            "no Python process of the job was seen to take a step with a `torch.optim` optimizer{obstacles}"
        ));
    };
    if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
        Err(format!("several processes trained as rank {}; audit one job at a time", pair[0]))
    } else if numbers.len() != size as usize {
        Err(format!(
            "the job has {size} ranks, and there are records only of {}; if the others ran on other \
             machines, join the folders with `shardcheck merge`{obstacles}",
            words::ranks(&numbers)
        ))
    } else {
        Ok(ranks)
    }
}

/// The problems for whatever is missing from the ranks' records.
pub fn omissions(machines: &[Machine], ranks: &[&Rank], steps: &[JoinedStep]) -> Vec<String> {
    let mut problems = Vec::new();
    for Rank { process, problem, .. } in ranks {
        problems.extend(
            problem.iter().map(|problem| {
                format!("rank {} was not audited to the end: {problem}", process.rank)
            }),
        );
    }
    if ranks.iter().any(|rank| rank.steps.len() != steps.len()) {
        problems.push("some steps were not taken by every rank, and were not compared".to_owned());
    } else if let Some(problem) = ended_before_start(machines).filter(|_| steps.is_empty()) {
        problems.push(problem);
    } else if problems.is_empty()
        && !steps.iter().flat_map(|step| &step.parameters).any(PerRank::has_gradient)
    {
        problems.push("no optimizer was given a gradient".to_owned());
    }
    if problems.is_empty() && failures(machines).is_empty() {
        problems.extend(early_end(machines, ranks, steps));
    }
    let ends = ranks.iter().filter_map(|rank| rank.end.as_ref());
    for optimizer in ends.flat_map(|end| &end.never_stepped).collect::<BTreeSet<_>>() {
        problems
            .push(format!("{optimizer} has gradients and took no step, so they were not compared"));
    }
    problems
}

fn ended_before_start(machines: &[Machine]) -> Option<String> {
    let after = machines.iter().find_map(|machine| machine.job.after)?;
    let has_trained =
        machines.iter().flat_map(|machine| &machine.run).any(|run| !run.steps.is_empty());
    has_trained.then(|| format!("the job ended before step {after}, where the audit was to begin"))
}

/// Detects a job that ended too early. It may have caught an error and exited with 0.
fn early_end(machines: &[Machine], ranks: &[&Rank], steps: &[JoinedStep]) -> Option<String> {
    // Folders of the first release have no `run`, and keep the verdict that they had then.
    let asked = machines
        .iter()
        .filter(|machine| machine.run.is_some())
        .map(|machine| machine.job.steps)
        .max()?;
    let after = machines.iter().find_map(|machine| machine.job.after);
    let audited = |step: &JoinedStep| {
        step.first.number - after.map_or(0, |_| step.first.skipped.min(step.first.number))
    };
    let taken = steps.iter().map(audited).max()?;
    if taken < asked {
        return Some(format!(
            "the job ended after {}{}, and {asked} were to be audited; if it really is that short, \
             use --steps {taken}",
            Count(taken, "step"),
            after.map(|step| format!(" from step {step} on")).unwrap_or_default()
        ));
    }
    let cut: Vec<_> =
        ranks.iter().filter(|rank| rank.end.is_none()).map(|rank| rank.process.rank).collect();
    (!cut.is_empty())
        .then(|| format!("the records of {} stop before the audit's end", words::ranks(&cut)))
}

/// How the job failed, on each machine where it did.
pub fn failures(machines: &[Machine]) -> Vec<String> {
    let hosts: BTreeSet<_> = machines
        .iter()
        .filter(|machine| machine.ran_out_of_memory())
        .map(|machine| machine.job.host.clone())
        .collect();
    if !hosts.is_empty() {
        return vec![format!(
            "memory ran out on {} during the audit, whose own copies of weights and activations take \
             memory that the job would otherwise have; that is no fault of the job, so audit it with \
             a smaller batch or fewer layers",
            words::list(&Vec::from_iter(hosts))
        )];
    }
    let failure =
        |machine: &Machine| Some(format!("the job on {} {}", machine.job.host, machine.failure()?));
    let mut failures: Vec<_> = machines.iter().filter_map(failure).collect();
    failures.dedup();
    failures
}

impl Machine {
    pub fn exit(&self) -> Exit {
        Exit {
            status: self.job.exit_status,
            signal: self.job.signal,
            stopped_by: self.job.stopped_by,
        }
    }

    /// Whether memory ran out during the audited steps. After them the probe holds no memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.ran_out_of_memory && !self.is_audited())
    }

    fn is_audited(&self) -> bool {
        let is_whole = |rank: &Rank| rank.end.is_some() && rank.problem.is_none();
        self.run.as_ref().is_some_and(|run| run.is_audited) && self.processes.iter().all(is_whole)
    }

    fn failure(&self) -> Option<String> {
        let is_as_meant = match &self.run {
            Some(run) => run.was_ended || (run.is_audited && !self.exit().has_ended()),
            // The first release ended a job from inside, with no chance to shut its process group down.
            None => {
                !self.processes.is_empty() && self.processes.iter().all(|rank| rank.end.is_some())
            }
        };
        self.exit().failure().filter(|_| !is_as_meant)
    }
}
