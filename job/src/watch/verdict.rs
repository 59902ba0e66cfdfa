//! Judges each process's samples, and makes the report of `watch`.

use std::collections::BTreeSet;

use super::causes::{self, Cause};
use super::leak::{self, Outcome};
use super::results::{Report, Unit, Watched};
use super::samples::{Identity, Machine, Process};
use super::{completeness, epochs, replicas};
use crate::finding::Finding;
use crate::{hang, run};
use shardcheck_report::base::figures::{Count, bytes};
use shardcheck_report::growth::{Account, Measured, PythonMemory};
use shardcheck_report::{Kind, Known, ReportedFinding, Status, Workload, catalogue};

pub fn judge(machines: &[Machine], known: &Known) -> Report {
    let seconds = machines.iter().map(|machine| machine.job.seconds).fold(0.0, f64::max);
    let mut report = Report { seconds, ..Report::default() };
    report.watched = machines.iter().map(|machine| machine.job.clone()).collect();
    let parts = run::parts(machines);
    if let Some(mismatch) = run::mismatch(&parts) {
        report.add_problem(Status::Unchecked, mismatch);
        return report;
    }
    let processes = completeness::reported(machines);
    let has_several_hosts = machines.iter().any(|machine| machine.job.host != machines[0].job.host);
    let mut undecided = BTreeSet::new();
    for &(machine, process) in &processes {
        let name = name(&process.identity, &machine.job, has_several_hosts);
        add_process(&mut report, (machine, process), name, known, &mut undecided);
    }
    let growths = report.workloads.iter().filter_map(|workload| workload.measured.growth_per_step);
    report.growth_per_step =
        growths.max_by(|a, b| a.heap_bytes.unwrap_or(0.0).total_cmp(&b.heap_bytes.unwrap_or(0.0)));
    let trainers: Vec<_> = processes.iter().map(|(_, process)| *process).collect();
    let (mut findings, checks) = replicas::judge(&trainers);
    findings.extend(epochs::judge(&trainers));
    report.replicas = checks;
    for (finding, machine) in findings.iter().zip(machines.first().into_iter().cycle()) {
        report.add_finding(finding.filed(&machine.folder, &machine.job.replay(false), known));
    }
    run::add_notes(&mut report, &parts);
    let failures = completeness::failures(machines);
    let is_over = machines.iter().all(|machine| machine.job.exit().has_ended_by_itself());
    let has_failed = is_over && !failures.is_empty();
    for failure in failures {
        report.problems.push(failure);
        // The findings remain valid, but neither the exit status nor any rank may show a pass.
        report.verdict = Status::Unchecked;
        for workload in &mut report.workloads {
            workload.verdict = workload.verdict.max(Status::Unchecked);
        }
    }
    if let Some(Machine { job, .. }) = machines.first() {
        hang::conclude(&mut report, &parts, has_failed, &job.replay(true), known);
    }
    if report.new_findings().next().is_none() {
        for problem in completeness::omissions(machines, &processes, &run::obstacles(&parts)) {
            report.add_problem(Status::Unchecked, problem);
        }
    }
    run::add_to(&mut report, &parts);
    report
}

fn name(identity: &Identity, job: &Watched, names_host: bool) -> String {
    let host = if names_host { format!(" on {}", job.host) } else { String::new() };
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

/// `undecided` has the reasons for undecided growth that are in the report already.
fn add_process(
    report: &mut Report,
    (machine, process): (&Machine, &Process),
    name: String,
    known: &Known,
    undecided: &mut BTreeSet<String>,
) {
    if let Some(problem) = &process.problem {
        report.add_problem(Status::Unchecked, format!("{name} could not be sampled: {problem}"));
    }
    let (steps, python) = (process.last_step(), Some(PythonMemory::default()));
    let measured = Measured { steps, python, ..Measured::default() };
    let program = machine.job.command.clone();
    let mut workload =
        Workload { name, verdict: Status::Unchecked, failure: None, program, measured };
    if process.has_enough_samples() {
        let outcome;
        (workload.measured, outcome) = leak::judge(process, machine.job.threshold_bytes);
        report.programs += 1;
        match outcome {
            Outcome::Bounded(note) => {
                workload.verdict = Status::Pass;
                report.notes.extend(note.filter(|note| !report.notes.contains(note)));
            }
            Outcome::Undecided { reason, steps } if undecided.insert(reason.clone()) => {
                let problem = format!(
                    "memory grows, but a bounded cache may explain it: {reason}; it takes about {} to tell",
                    Count(steps, "step")
                );
                report.add_problem(Status::Unchecked, problem);
            }
            Outcome::Undecided { .. } => {}
            Outcome::Leak { account, projected_bytes } => {
                workload.verdict = Status::Fail;
                add_leaks(report, (machine, process), &workload, account, projected_bytes, known);
            }
        }
    }
    report.roles.push(process.identity.unit);
    report.workloads.push(workload);
}

/// Reports a leaking process's causes from the largest down, up to the first that is not known.
fn add_leaks(
    report: &mut Report,
    (Machine { job, run, .. }, process): (&Machine, &Process),
    Workload { name, measured, .. }: &Workload,
    account: Account,
    projected_bytes: f64,
    known: &Known,
) {
    let [growth, threshold] = [projected_bytes, job.threshold_bytes as f64].map(bytes);
    let headline =
        format!("{name} would grow by {growth} in 100,000 steps, where {threshold} is allowed");
    let place = if process.identity.worker.is_some() { " in worker" } else { "" };
    // The first release named a leak by its account alone, and `--known` files with that name still match.
    let broad = Finding::new(Kind::Leak, "").about(&format!("{}{place}", account.name())).key.cause;
    for cause in causes::by_size(measured, job.threshold_bytes) {
        let mut finding = finding(process, measured, account, &headline, &cause);
        finding.key.cause =
            if run.is_some() { format!("{broad}-{}", cause.key) } else { broad.clone() };
        let is_listed = known.contains(&finding.key.cause);
        if !is_listed && known.contains(&broad) {
            finding.notes.push(format!(
                "the known cause {broad} excuses every such leak; list {} instead",
                finding.key.cause
            ));
        }
        match report.findings.iter_mut().find(|earlier| earlier.cause == finding.key.cause) {
            Some(earlier) => earlier.found_in.push(name.clone()),
            None => {
                let filed = finding.filed(&process.path, &job.replay(false), known);
                let (found_in, known) = (vec![name.clone()], is_listed || known.contains(&broad));
                report.add_finding(ReportedFinding { found_in, known, ..filed });
            }
        }
        // A smaller leak must not hide behind one that is known.
        if !is_listed || run.is_none() {
            break;
        }
    }
}

fn finding(
    process: &Process,
    measured: &Measured,
    account: Account,
    headline: &str,
    cause: &Cause,
) -> Finding {
    let words = cause.words.as_ref().map(|words| format!(": {words}")).unwrap_or_default();
    let mut finding = Finding::new(Kind::Leak, format!("{headline}{words}"));
    finding.notes = measured.describe_growth(&mut finding.key);
    catalogue::name(&finding.key, &mut finding.notes, process.identity.torch.as_deref());
    finding.notes.extend(match account {
        Account::DeviceCached => Some(
            "PyTorch's allocator reserves ever more, though tensors take no more: its cached blocks \
             do not fit the new sizes; try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True".to_owned(),
        ),
        Account::DeviceOther => Some(
            "it is outside PyTorch's allocator: look for process groups, CUDA graphs or handles of a \
             library that are made in each step".to_owned(),
        ),
        _ => None,
    });
    if cause.words.is_none() && account == Account::Malloc {
        let means = match &process.native {
            Some(search) if search.has_memray => None,
            Some(_) => Some("`pip install memray` for the job's Python"),
            None => Some("run more steps, with memray installed"),
        };
        finding.notes.extend(
            means.map(|advice| format!("to find where native code allocates it, {advice}")),
        );
    }
    finding
}
