//! The command line: parses the arguments, runs the command, and gives its exit status.

mod args;
mod audit;
mod campaign;
mod compare;
mod console;
mod context;
mod ops;
mod profiles;
mod programs;
mod refusal;
mod resume;
mod watch;

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::CommandFactory;
use shardcheck_core::Error;
use shardcheck_report::{ReportError, Status};
use shardcheck_verify::results::Report;

use crate::contract::Target;
use crate::options::OwnRuntime;
use crate::{Fault, Interrupt, Job, Options, TargetKind};
use args::{Arguments, Command, Common, PyTorch};
use context::{Context, add_problem, exit_status};
use programs::Runner;
use refusal::Refusal;

/// What a shell reports for a process that SIGINT ended.
const INTERRUPTED: i32 = 130;
/// What Rust reports for a panic.
const PANICKED: u8 = 101;

/// The `shardcheck` command.
pub fn main() -> ExitCode {
    run_catching(None)
}

/// The commands `check`, `run`, `leak`, `bench`, `compare`, `campaign` and `merge` for
/// [your own runtime](crate::contract). Call it from the `main` of a binary whose global allocator is
/// [`Allocator`](crate::Allocator).
pub fn main_with_target(target: impl Target + 'static) -> ExitCode {
    let command = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
    run_catching(Some(OwnRuntime { target: Arc::new(target), command }))
}

fn run_catching(own: Option<OwnRuntime>) -> ExitCode {
    // A panic is reported here, since the panic hook is silenced inside the runtime and standard
    // error is closed while dhat writes.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(own))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        console::complain(console::ERROR, "error", format!("shardcheck itself panicked: {text}"));
        PANICKED.into()
    })
}

fn run(own: Option<OwnRuntime>) -> ExitCode {
    let Arguments { command, common, pytorch } = Arguments::read(own.is_some());
    let out = common.out.clone().unwrap_or_else(|| command.default_out());
    let had_report = match set_aside_report(&command, &common, &out) {
        Ok(had_report) => had_report,
        Err(error) => {
            console::complain(console::ERROR, "error", error);
            return Status::Error.exit_code().into();
        }
    };
    let (target, fault, seed, torch) = (common.target, common.inject, common.seed, pytorch.torch());
    let mut options = Options { target, fault, seed, torch, own, ..Options::default() };
    // `Job::from_env` sets environment variables, so it must run before any thread is started.
    if !matches!(common.target, TargetKind::Native | TargetKind::Torch)
        && !matches!(command, Command::Faults | Command::Completions { .. })
    {
        match Job::from_env() {
            Ok(job) => options.job = job,
            Err(error) => return without_job(&error).into(),
        }
    }
    // `audit`, `watch` and `resume` forward Ctrl-C to the job instead.
    if command.job().is_none() {
        stop_on_interrupt(options.interrupt.clone());
    }
    crate::quiet_runtime_panics();
    shardcheck_verify::heap::quiet_heap_profiler();
    ExitCode::from(match options.job.clone() {
        None => execute(command, common, &pytorch, options, had_report),
        Some(job) if job.rank() > 0 => {
            job.serve(common.target).unwrap_or_else(|it| without_job(&it))
        }
        Some(job) => {
            let exit_code = execute(command, common, &pytorch, options, had_report);
            // If a rank has been lost, the others know already.
            _ = job.finish(exit_code);
            exit_code
        }
    })
}

/// Refuses an `--out` that is not this command's to write, before any work is done. Gives whether
/// there was a report.
fn set_aside_report(command: &Command, common: &Common, out: &Path) -> Result<bool, ReportError> {
    let is_comparison = matches!(command, Command::Compare(_)) && common.out.is_some();
    let keeps_report = matches!(command, Command::Campaign(_) | Command::Merge { .. });
    if is_comparison {
        shardcheck_report::set_aside_comparison(out).map(|()| false)
    } else if command.replaces_report(out) {
        shardcheck_job::require_no_running_job(out)?;
        shardcheck_report::set_aside_report(out)
    } else if keeps_report {
        shardcheck_job::require_no_running_job(out)?;
        shardcheck_report::require_replaceable(out).map(|()| false)
    } else {
        Ok(false)
    }
}

/// Reports that the processes of a multi-process run could not connect, or lost each other.
fn without_job(error: &Error) -> u8 {
    console::complain(console::ERROR, "error", error);
    let is_usage = matches!(error, Error::Invalid { .. });
    if is_usage { Status::Error } else { Status::Unchecked }.exit_code()
}

fn execute(
    command: Command,
    common: Common,
    pytorch: &PyTorch,
    options: Options,
    had_report: bool,
) -> u8 {
    let context = Context {
        options,
        out: common.out.clone().unwrap_or_else(|| command.default_out()),
        known: common.known.clone().unwrap_or_default(),
        json: common.json,
        start: Instant::now(),
    };
    // The commands that run programs fill this report. Any command that cannot start puts its error here.
    let mut report = Report::default();
    let mut run_programs = |run: &dyn Fn(&mut Runner<'_>) -> Result<(), Refusal>| {
        run(&mut Runner::open(&context, pytorch, &mut report)?)?;
        Ok(conclude(&context, &mut report, command.is_saved_at_end(), true))
    };
    let result = match &command {
        Command::Faults => Ok(exit_status(Status::Pass, list_faults(common.json))),
        Command::Completions { shell } => Ok(exit_status(Status::Pass, print_completions(*shell))),
        Command::Compare(compare) if compare.is_of_audits() => {
            context.compare_audits(compare, common.out.is_some())
        }
        Command::Compare(compare) => context.compare(compare, common.out.is_some()),
        Command::Campaign(campaign) => context.campaign(campaign, pytorch.python.is_some()),
        Command::Ops(ops) => context.ops(ops, pytorch),
        Command::Upgrade(upgrade) => context.upgrade(upgrade, pytorch),
        Command::Reproducers(chosen) => context.reproducers(chosen, pytorch),
        Command::Audit(audit) => context.audit(audit),
        Command::Merge { folders } if command.merges_audits() => context.merge_audits(folders),
        Command::Resume(resume) => context.resume(resume),
        Command::Merge { folders } if command.merges_resumes() => context.merge_resumes(folders),
        Command::Watch(watch) => context.watch(watch),
        Command::Merge { folders } if command.merges_samples() => context.merge_samples(folders),
        Command::Merge { folders } => context.merge(folders),
        Command::Check(check) => run_programs(&|runner| runner.check(check, pytorch.plain)),
        Command::Run { files } => run_programs(&|runner| runner.run(files)),
        Command::Leak(looping) => run_programs(&|runner| runner.leak(looping)),
        Command::Bench(looping) => run_programs(&|runner| runner.bench(looping)),
    };
    result.unwrap_or_else(|refusal: Refusal| {
        add_problem(&mut report, refusal.status(), refusal);
        // The report of a command that did not start only replaces an earlier one.
        conclude(&context, &mut report, command.is_saved_at_end() && had_report, false)
    })
}

/// Completes a report of programs, saves it if it `is_saved`, and gives the exit status.
fn conclude(context: &Context, report: &mut Report, is_saved: bool, has_run: bool) -> u8 {
    if report.programs == 0 && report.refused > 0 {
        add_problem(report, Status::Unchecked, "the target refused every program");
    }
    // NCCL's version is known only once it has been used.
    if let versions @ [_, ..] = &shardcheck_core::gpu_versions()[..] {
        report.target = Some(versions.join(", "));
    }
    report.seconds = context.start.elapsed().as_secs_f64();
    if is_saved && let Err(error) = profiles::choose_main(&context.out, &report.workloads) {
        add_problem(
            report,
            Status::Error,
            ReportError::writing(&profiles::main(&context.out))(error),
        );
    }
    let page = is_saved.then(|| context.save(report)).flatten();
    if has_run || context.json {
        context.summarize(report, page.as_deref())
    } else {
        report.verdict.exit_code()
    }
}

/// The first Ctrl-C ends the work after the current statement, and the second ends the process.
fn stop_on_interrupt(interrupt: Interrupt) {
    let handler = move || {
        if interrupt.is_raised() {
            std::process::exit(INTERRUPTED);
        }
        interrupt.raise();
    };
    // Without a handler Ctrl-C ends the process at once, and findings are saved as they come anyway.
    _ = ctrlc::set_handler(handler);
}

fn list_faults(json: bool) -> io::Result<()> {
    if !json {
        return Fault::ALL.iter().try_for_each(|fault| console::print(fault.name()));
    }
    let entry = |fault: &Fault| serde_json::json!({"name": fault.name(), "description": fault.description()});
    let faults: Vec<_> = Fault::ALL.iter().map(entry).collect();
    console::print_json(&serde_json::json!({"faults": faults}))
}

fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
    // clap_complete panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), env!("CARGO_PKG_NAME"), &mut script);
    console::print(String::from_utf8_lossy(&script).trim_end())
}
