//! From samples to a report.

use super::Watched;
use super::samples::{Identity, Machine, Process, Unit};
use crate::base::figures::bytes;
use crate::finding::{Finding, Kind, Known};
use crate::growth::{Account, Balance, Measured, PythonMemory, visible_period};
use crate::job::launch;
use crate::report::accounts::PROJECTED_STEPS;
use crate::report::{Filed, Report, Status, Workload};

/// What a tensor or a spec costs at the least, most of it in blocks that malloc's noise would hide.
const OBJECT_BYTES: f64 = 256.0;
/// What it may keep alive besides, such as its graph. Growth beyond that has another reason.
const KEPT_BYTES: f64 = 65_536.0;
/// Tracing sees the parts of objects that a census does not count.
const TRACED_PER_COUNTED: f64 = 3.0;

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
        add_process(
            &mut report,
            job,
            process,
            name(&process.identity, job, machines.len() > 1),
            known,
        );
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
    let growths = report.workloads.iter().filter_map(|it| it.measured.growth_per_step);
    report.growth_per_step =
        growths.max_by(|a, b| a.heap_bytes.unwrap_or(0.0).total_cmp(&b.heap_bytes.unwrap_or(0.0)));
    for machine in machines {
        report.seconds = report.seconds.max(machine.job.seconds);
        report.watched.push(machine.job.clone());
        if let Some(failure) = failure(machine) {
            report.problems.push(format!("the job on {} {failure}", machine.job.host));
            // Its findings stand, but the exit status must tell that the job failed.
            report.verdict = Status::Unchecked;
        }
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

fn failure(Machine { job, processes }: &Machine) -> Option<String> {
    let mut stepping = processes.iter().filter(|it| it.identity.unit == Unit::Step).peekable();
    let is_stopped =
        |it: &Process| job.steps.is_some() && it.samples.last().map(|last| last.0) >= job.steps;
    // A job that is stopped has no chance to shut its process group down.
    let was_stopped = stepping.peek().is_some() && stepping.all(is_stopped);
    let has_ended = job.exit_status.or(job.signal).is_some();
    launch::failure(job.exit_status, job.signal).filter(|_| !(was_stopped && has_ended))
}

fn add_process(report: &mut Report, job: &Watched, process: &Process, name: String, known: &Known) {
    if let Some(problem) = &process.problem {
        report.add_problem(Status::Unchecked, format!("{name} could not be sampled: {problem}"));
    }
    let (steps, is_judged) = (last_step(process), is_judged(process));
    let measured = if is_judged {
        measure(process)
    } else {
        Measured { steps, python: Some(PythonMemory::default()), ..Measured::default() }
    };
    let growth = measured.growth_per_step.and_then(|growth| growth.heap_bytes).unwrap_or(0.0)
        * PROJECTED_STEPS;
    let culprit =
        measured.python.as_ref().and_then(culprit).filter(|_| growth > job.threshold_bytes as f64);
    if let Some(account) = culprit {
        let [growth, threshold] = [growth, job.threshold_bytes as f64].map(bytes);
        let message =
            format!("{name} would grow by {growth} in 100,000 steps, where {threshold} is allowed");
        let place = if process.identity.worker.is_some() { " in worker" } else { "" };
        let mut finding =
            Finding::new(Kind::Leak, message).about(&format!("{}{place}", account.name()));
        finding.describe_growth(&measured);
        match report.findings.iter_mut().find(|earlier| earlier.cause == finding.cause) {
            Some(earlier) => earlier.found_in.push(name.clone()),
            None => {
                let replay = format!("shardcheck watch -- {}", job.command);
                let filed = Filed::of_job(&finding, &process.path, name.clone(), replay);
                report.add_finding(Filed { known: known.contains(&filed.cause), ..filed });
            }
        }
    }
    let verdict = match culprit {
        Some(_) => Status::Fail,
        None if is_judged => Status::Pass,
        None => Status::Unchecked,
    };
    report.programs += u64::from(is_judged);
    report.workloads.push(Workload { name, verdict, program: job.command.clone(), measured });
}

fn last_step(process: &Process) -> u64 {
    process.samples.last().map_or(0, |last| last.0)
}

fn is_judged(process: &Process) -> bool {
    let steps: Vec<_> = process.samples.iter().map(|(step, _)| *step).collect();
    last_step(process) >= process.identity.unit.fewest() && visible_period(&steps).is_some()
}

fn measure(process: &Process) -> Measured {
    let memory = PythonMemory::of(&process.samples);
    let sizes: f64 = growing_sizes(&memory).map(|balance| balance.per_step).sum();
    let objects = OBJECT_BYTES * (memory.rate(Account::Specs) + memory.rate(Account::Tensors));
    let python_bytes = memory.rate(Account::Python).max(objects);
    let mut measured = memory.measured(sizes.max(objects));
    if python_bytes == 0.0 {
        return measured;
    }
    if let Some((steps, explanation)) = &process.traced {
        explanation.add_to(&mut measured, *steps);
        // A full cache that replaces its entries also allocates in a window, but nothing grows by it.
        let mut left = TRACED_PER_COUNTED * python_bytes;
        measured.sites.retain(|site| {
            left -= site.bytes_per_step;
            left + site.bytes_per_step > 0.0
        });
    }
    if let (Some((steps, explanation)), Some(memory)) = (&process.held, &mut measured.python)
        && memory.holders.is_empty()
    {
        memory.holders = explanation.rare_holders(*steps);
    }
    measured
}

/// They do not overlap, and resident memory is their sum.
fn growing_sizes(memory: &PythonMemory) -> impl Iterator<Item = &Balance> {
    memory.growing().filter(|it| it.account.is_size() && it.account != Account::Resident)
}

/// The account that says most about the mistake. A kept tensor also keeps its graph, in malloc.
fn culprit(memory: &PythonMemory) -> Option<Account> {
    use Account::{CpuTensors, DeviceTensors, PinnedTensors};
    let largest = growing_sizes(memory).max_by(|a, b| a.per_step.total_cmp(&b.per_step));
    let counted = memory.growing().find(|balance| !balance.account.is_size());
    let says_more = |size: &&Balance| {
        let is_data = matches!(size.account, CpuTensors | PinnedTensors | DeviceTensors);
        let bytes_each = if is_data { OBJECT_BYTES } else { KEPT_BYTES };
        counted.is_none_or(|counted| size.per_step > bytes_each * counted.per_step)
    };
    largest.filter(says_more).or(counted).map(|balance| balance.account)
}
