//! Replays the findings of the last campaign in the folder. A rare bug that is still there would
//! otherwise pass for fixed, just because tonight's programs missed it.

use std::fs;
use std::path::Path;

use shardcheck_report::ReportedFinding;

use super::slice::{HIGHEST_STATUS, SHRINKING_TIMEOUTS, Slice};
use super::target::FuzzTarget;
use super::{Result, Task, triage};

/// The name in a finding's `found_in` for its own replay.
const ACTIVITY: &str = "replay";

/// Replays a finding. It gains a hit if it fails as it did, and leaves the report if its program shows it
/// no more. One that these tasks cannot replay stays as it is.
///
/// The stored command is read for its verb, seed and target, and never run: a report may come from anywhere.
pub fn replay(slice: &Slice<'_>, finding: &ReportedFinding, tasks: &[Task]) -> Result<()> {
    let words = shlex::split(&finding.replay).unwrap_or_default();
    let after =
        |flag: &str| words.iter().skip_while(|word| *word != flag).nth(1).map(String::as_str);
    let file = Path::new(&finding.path);
    // The command of a fuzz target ends in its name or its path, and the input.
    let runner = words.iter().rev().nth(1).and_then(|word| word.rsplit('/').next());
    let crash = if let Some(target) =
        FuzzTarget::ALL.into_iter().find(|each| Some(each.name()) == runner)
    {
        let Some(input) = fs::read(file).ok().filter(|_| tasks.contains(&Task::Fuzz(target)))
        else {
            return Ok(());
        };
        let seed = words[0].split_once('=').and_then(|(_, seed)| seed.parse().ok());
        triage::run_alone(slice, target, &input, seed)?
    } else {
        let (verb, task) = match (words.get(1).map(String::as_str), after("--target")) {
            (Some("ops"), _) if after("--case").is_some() => ("ops", Task::Ops),
            (Some(verb @ ("run" | "leak")), None) => (verb, Task::Random),
            (Some(verb @ ("run" | "leak")), Some("cuda")) => (verb, Task::Cuda),
            (Some(verb @ ("run" | "leak")), Some("torch")) => (verb, Task::Torch),
            _ => return Ok(()),
        };
        if !tasks.contains(&task) {
            return Ok(());
        }
        let seed = after("--seed").and_then(|seed| seed.parse().ok()).unwrap_or(0);
        let mut arguments = [vec![verb.to_owned()], slice.flags(task, seed)].concat();
        arguments.extend(words.iter().filter(|word| *word == "--plain").cloned());
        arguments.extend((task == Task::Ops).then(|| format!("--case={}", file.display())));
        let file = (task != Task::Ops).then_some(file);
        let result =
            slice.run_shardcheck(&arguments, file, SHRINKING_TIMEOUTS * slice.settings.timeout)?;
        slice.file_findings(&result, ACTIVITY)?;
        let crash = result.exit.crash(HIGHEST_STATUS);
        let was_checked = matches!(result.exit.code(), Some(0 | 1));
        if crash.is_none() && !was_checked {
            return Ok(());
        }
        crash
    };
    match crash {
        Some(_) => _ = slice.journal.hit(&finding.cause, ACTIVITY, 1),
        None if slice.is_interrupted() => {}
        None => slice.journal.retire_unless_hit(&finding.cause),
    }
    Ok(())
}
