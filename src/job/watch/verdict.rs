//! From samples to a report.

use super::Watched;
use super::leak::{self, Outcome};
use super::samples::{Identity, Machine, Process, Unit};
use crate::base::figures::bytes;
use crate::finding::{Finding, Kind, Known, catalogue};
use crate::growth::{Account, Measured, PythonMemory, visible_period};
use crate::job::{hang, launch};
use crate::report::{Filed, Report, Status, Workload};

impl Unit {
    /// With fewer, a warm-up looks like a leak.
    fn fewest(self) -> u64 {
        if self == Self::Second { 5 } else { 16 }
    }
}

pub fn judge(machines: &[Machine], known: &Known) -> Report {
    let mut report = Report::new();
    let all =
        machines.iter().flat_map(|it| it.processes.iter().map(move |process| (&it.job, process)));
    let mut processes: Vec<_> = all.collect();
    // Beside a training loop, the rest are launchers, helpers, and its own start.
    if processes.iter().any(|(_, process)| process.identity.unit == Unit::Step) {
        processes.retain(|(_, process)| process.identity.unit != Unit::Second);
    }
    processes.sort_by_key(|(_, Process { identity, .. })| {
        (identity.unit, identity.rank, identity.worker)
    });
    for &(job, process) in &processes {
        let name = name(&process.identity, job, machines.len() > 1);
        add_process(&mut report, job, process, name, known);
    }
    let growths = report.workloads.iter().filter_map(|it| it.measured.growth_per_step);
    report.growth_per_step =
        growths.max_by(|a, b| a.heap_bytes.unwrap_or(0.0).total_cmp(&b.heap_bytes.unwrap_or(0.0)));
    for machine in machines {
        report.seconds = report.seconds.max(machine.job.seconds);
        report.watched.push(machine.job.clone());
        if let Some(failure) = failure(machine) {
            report.problems.push(format!("the job on {} {failure}", machine.job.host));
            // Its findings stand, but neither the exit status nor a rank may say that all went well.
            report.verdict = Status::Unchecked;
            report
                .workloads
                .iter_mut()
                .for_each(|it| it.verdict = it.verdict.max(Status::Unchecked));
        }
    }
    if let Some(Machine { job, .. }) = machines.first() {
        let folders: Vec<_> = machines.iter().map(|it| it.folder.as_path()).collect();
        let has_failed = machines.iter().any(|it| failure(it).is_some())
            && machines.iter().all(|it| it.job.has_ended() && it.job.stopped_by.is_none());
        hang::conclude(&mut report, &folders, has_failed, &job.replay(true), known);
    }
    let is_main = |process: &Process| process.identity.worker.is_none();
    let has_verdict = processes.iter().any(|(_, process)| is_main(process) && is_judged(process));
    if !has_verdict && report.findings.is_empty() {
        let reason = if report.workloads.is_empty() {
            "no Python process was sampled"
        } else {
            "the job had too few steps to tell"
        };
        report.add_problem(Status::Unchecked, reason);
    }
    report
}

fn name(identity: &Identity, job: &Watched, has_peers: bool) -> String {
    let host = if has_peers { format!(" on {}", job.host) } else { String::new() };
    match (identity.rank, identity.worker, identity.unit) {
        (Some(rank), Some(worker), _) => {
            format!("DataLoader worker {worker} of rank {rank}{host}")
        }
        (None, Some(worker), _) => format!("DataLoader worker {worker}{host}"),
        (_, _, Unit::Second) => format!("process {}{host} (a step is a second)", identity.pid),
        (Some(rank), ..) => format!("rank {rank}{host}"),
        (None, ..) => format!("process {}{host}", identity.pid),
    }
}

fn failure(Machine { job, processes, .. }: &Machine) -> Option<String> {
    let mut stepping = processes.iter().filter(|it| it.identity.unit == Unit::Step).peekable();
    let is_done = |it: &Process| job.steps.is_some_and(|steps| last_step(it) >= steps);
    // A job that the probe ends has no chance to shut its process group down.
    let was_ended = stepping.peek().is_some() && stepping.all(is_done) && job.has_ended();
    launch::failure(job.exit_status, job.signal, job.stopped_by).filter(|_| !was_ended)
}

fn add_process(report: &mut Report, job: &Watched, process: &Process, name: String, known: &Known) {
    if let Some(problem) = &process.problem {
        report.add_problem(Status::Unchecked, format!("{name} could not be sampled: {problem}"));
    }
    let (steps, python) = (last_step(process), Some(PythonMemory::default()));
    let (mut measured, mut verdict) =
        (Measured { steps, python, ..Measured::default() }, Status::Unchecked);
    if is_judged(process) {
        let outcome;
        (measured, outcome) = leak::judge(process, job.threshold_bytes);
        report.programs += 1;
        match outcome {
            Outcome::Bounded(note) => {
                verdict = Status::Pass;
                report.notes.extend(note.filter(|note| !report.notes.contains(note)));
            }
            Outcome::Open(reason) => {
                let problem = format!("growth cannot yet be told from filling: {reason}");
                if !report
                    .problems
                    .iter()
                    .any(|it| it.split(';').next() == problem.split(';').next())
                {
                    report.add_problem(Status::Unchecked, problem);
                }
            }
            Outcome::Leak { account, projected_bytes } => {
                verdict = Status::Fail;
                let [growth, threshold] = [projected_bytes, job.threshold_bytes as f64].map(bytes);
                let growth = format!("{name} would grow by {growth} in 100,000 steps");
                let finding = finding(process, &measured, account, &growth, &threshold);
                match report.findings.iter_mut().find(|earlier| earlier.cause == finding.cause) {
                    Some(earlier) => earlier.found_in.push(name.clone()),
                    None => {
                        let filed =
                            Filed::of_job(&finding, &process.path, name.clone(), job.replay(false));
                        report.add_finding(Filed { known: known.contains(&filed.cause), ..filed });
                    }
                }
            }
        }
    }
    report.workloads.push(Workload { name, verdict, program: job.command.clone(), measured });
}

fn finding(
    process: &Process,
    measured: &Measured,
    account: Account,
    growth: &str,
    threshold: &str,
) -> Box<Finding> {
    let cause = measured.largest_cause().map(|cause| format!(": {cause}")).unwrap_or_default();
    let message = format!("{growth}, where {threshold} is allowed{cause}");
    let place = if process.identity.worker.is_some() { " in worker" } else { "" };
    let mut finding =
        Finding::new(Kind::Leak, message).about(&format!("{}{place}", account.name()));
    finding.describe_growth(measured);
    catalogue::name(&mut finding, process.identity.torch.as_deref());
    if cause.is_empty() && account == Account::Malloc {
        let means = match &process.native {
            Some(search) if search.has_memray => None,
            Some(_) => Some("`pip install memray` for the job's Python"),
            None => Some("run more steps, with memray installed"),
        };
        finding
            .notes
            .extend(means.map(|it| format!("to find where native code allocates it, {it}")));
    }
    finding
}

fn last_step(process: &Process) -> u64 {
    process.samples.last().map_or(0, |last| last.0)
}

fn is_judged(process: &Process) -> bool {
    let steps: Vec<_> = process.samples.iter().map(|(step, _)| *step).collect();
    last_step(process) >= process.identity.unit.fewest() && visible_period(&steps).is_some()
}
