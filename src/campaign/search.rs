//! A slice of `shardcheck check`, whose unguided programs come several times as fast as a fuzzer's,
//! or of `shardcheck ops`.

use std::process::Command;

use super::journal::Tally;
use super::slice::{HIGHEST_STATUS, SHRINKING_TIMEOUTS, Slice};
use super::{CampaignSettings, Report, Result, Task, child, scratch, triage};

/// Whether there is a GPU. A child process finds out, so that this one holds no CUDA context.
pub fn has_gpu(settings: &CampaignSettings) -> Result<bool> {
    let mut command = Command::new(&settings.command);
    command.args(["check", "--random-only", "--cases=1", "--target=cuda", "--out"]);
    let folder = scratch::scratch_folder(settings)?;
    command.arg(folder.path());
    let unchecked = shardcheck_report::Status::Unchecked.exit_code().into();
    Ok(child::supervise(settings, &mut command, SHRINKING_TIMEOUTS * settings.timeout)?.code()
        != Some(unchecked))
}

pub fn check(slice: &Slice<'_>, task: Task) -> Result<Tally> {
    let mut arguments = vec![if task == Task::Ops { "ops" } else { "check" }.to_owned()];
    if task != Task::Ops {
        arguments.extend(["--random-only".into(), "--keep-going".into()]);
    }
    arguments.extend(["--jobs=1".into(), format!("--time={}ms", slice.length.as_millis())]);
    arguments.extend(slice.flags(task, slice.seed));
    if matches!(task, Task::Torch | Task::Ops) {
        arguments.push(format!("--recall={}", slice.settings.out.display()));
    }
    let result = slice.run_shardcheck(
        &arguments,
        None,
        slice.length + SHRINKING_TIMEOUTS * slice.settings.timeout,
    )?;
    slice.file_findings(&result, task.name())?;
    // A slice in which PyTorch refused everything is no reason to give up: the next may get further.
    let was_refused =
        result.report.as_ref().is_some_and(|report| report.refused > 0 || report.ops.is_some());
    if let Some(crash) = result.exit.crash(HIGHEST_STATUS) {
        // The program died with the process, but the seed leads to it again.
        let replay = format!("{} {}", slice.settings.options.command(), arguments.join(" "));
        triage::file_bytes(slice, task.name(), replay.as_bytes(), crash, |_| replay.clone())?;
    } else if result.exit.code().is_some_and(|code| code > 1) && !was_refused {
        slice.journal.give_up(task, &result.exit.last_lines());
    }
    let Report { refusals, programs: executions, results, .. } = result.report.unwrap_or_default();
    let (random, ops) = (results.checked.random, results.ops);
    Ok(Tally {
        executions,
        programs: random.unwrap_or_default(),
        refusals,
        ops,
        ..Tally::default()
    })
}
