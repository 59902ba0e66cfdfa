//! A machine's folder of samples: `job.json`, and a file of JSON lines for each process.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Watched;
use crate::growth::{Counts, Explanation};
use crate::job::folder::{self, JOB_FILE, unreadable};
use crate::report::ReportError;

const VERSION: u32 = 1;

pub struct Machine {
    pub job: Watched,
    pub processes: Vec<Process>,
}

/// What a process counts as a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Step,
    /// One of its DataLoader's.
    Batch,
    Second,
}

#[derive(Deserialize)]
pub struct Identity {
    version: u32,
    pub unit: Unit,
    pub pid: u32,
    pub rank: Option<u32>,
    pub worker: Option<u32>,
}

pub struct Process {
    pub path: PathBuf,
    pub identity: Identity,
    pub samples: Vec<(u64, Counts)>,
    /// The last traced window, with its steps.
    pub traced: Option<([u64; 2], Explanation)>,
    /// The containers that grew over the last doubling of the run, with its steps.
    pub held: Option<(u64, Explanation)>,
    /// Why the probe gave up.
    pub problem: Option<String>,
}

/// A line, as `sampler.py` writes it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Record {
    Process(Identity),
    Counts(u64, Counts),
    Traced([u64; 2], Explanation),
    Held(u64, Explanation),
    Problem(String),
}

pub fn read(folder: &Path) -> Result<Machine, ReportError> {
    let job = folder::read_json(&folder.join(JOB_FILE))?;
    let processes = folder::journals(folder)?.filter_map(|path| process(path).transpose());
    Ok(Machine { job, processes: processes.collect::<Result<_, _>>()? })
}

fn process(path: PathBuf) -> Result<Option<Process>, ReportError> {
    let mut records = folder::read_lines(&path)?.into_iter();
    let identity = match records.next() {
        None => return Ok(None),
        Some(Record::Process(identity)) if identity.version == VERSION => identity,
        Some(_) => {
            return Err(unreadable(&path, format!("it holds no samples of version {VERSION}")));
        }
    };
    let (samples, traced, held, problem) = Default::default();
    let mut process = Process { path: path.clone(), identity, samples, traced, held, problem };
    for record in records {
        match record {
            Record::Counts(step, counts)
                if process.samples.last().is_none_or(|last| last.0 < step) =>
            {
                process.samples.push((step, counts));
            }
            Record::Traced(steps, explanation) if !steps.contains(&0) => {
                process.traced = Some((steps, explanation))
            }
            Record::Held(steps @ 1.., explanation) => process.held = Some((steps, explanation)),
            Record::Problem(problem) => process.problem = Some(problem),
            _ => {}
        }
    }
    Ok(Some(process))
}
