//! Where each rank stands, as `lookout.py` leaves it in a machine's folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Deserialize;

use super::stack::Frame;
use crate::job::{folder, launch};

const VERSION: u32 = 1;

/// One rank. Times are seconds of its machine's clock.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stand {
    pub version: u32,
    pub host: String,
    pub rank: u32,
    pub ranks: u32,
    pub is_distributed: bool,
    pub began: f64,
    /// The seconds without a step after which it is looked at.
    pub stall: f64,
    pub steps: u64,
    /// The latest, unless a step has come since.
    pub look: Option<Look>,
    /// It is there if Python shut down in order.
    pub end: Option<End>,
    /// When the command noticed that the process was gone.
    #[serde(skip)]
    pub gone_at: Option<f64>,
    #[serde(skip)]
    pub is_terminated: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Look {
    /// From the inside out.
    pub stack: Vec<Frame>,
    /// The module whose parameters FSDP is moving. The root's name is empty.
    pub module: Option<String>,
    pub groups: BTreeMap<String, Group>,
    /// The group of the collective on the stack, if that names one.
    pub group: Option<String>,
    /// Whether the innermost frame has a handle of an asynchronous collective.
    pub holds_work: bool,
    /// The flight recorder's last entries, and its oldest unfinished one.
    pub recent: Vec<Collective>,
    pub pending: Option<Collective>,
    /// Neither the stack nor the counts of collectives changed between these times.
    pub since: f64,
    pub at: f64,
    /// The seconds since its last step.
    pub waited: f64,
    /// Whether it neither computed nor moved data meanwhile.
    pub is_idle: bool,
    /// Whether it has destroyed its process groups.
    pub has_left: bool,
}

#[derive(Deserialize)]
pub struct Group {
    pub ranks: Vec<u32>,
    pub begun: u64,
}

#[derive(Deserialize)]
pub struct Collective {
    pub backend: String,
    pub group: String,
    pub number: u64,
    pub op: String,
    pub sizes: Vec<Vec<u64>>,
    pub is_p2p: bool,
}

#[derive(Deserialize)]
pub struct End {
    pub at: f64,
    /// Whether the probe ended it, after the steps that were asked for.
    pub is_stopped: bool,
    /// The first line of an uncaught exception.
    pub error: Option<String>,
    /// Where that was raised.
    #[serde(flatten)]
    pub place: Look,
}

impl Stand {
    pub fn ended_at(&self) -> Option<f64> {
        self.end.as_ref().map(|end| end.at).or(self.gone_at)
    }
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn files(machine: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = folder::entries(machine).unwrap_or_default().into_iter();
    entries.filter(|path| path.extension().is_some_and(|it| it == "stand"))
}

fn read_one(path: &Path) -> Option<Stand> {
    let stand = folder::read_json::<Stand>(path).ok().filter(|it| it.version == VERSION)?;
    let gone_at = folder::read_json(&path.with_extension("gone")).ok();
    let is_terminated = fs::metadata(path.with_extension("life")).is_ok_and(|it| it.len() > 0);
    Some(Stand { gone_at, is_terminated, ..stand })
}

/// The ranks of the latest job, in order. A launcher may have restarted it.
pub fn read(machines: &[&Path]) -> Vec<Stand> {
    let paths = machines.iter().flat_map(|machine| files(machine));
    let mut stands: Vec<_> = paths.filter_map(|path| read_one(&path)).collect();
    stands
        .sort_by(|a, b| a.is_distributed.cmp(&b.is_distributed).then(a.began.total_cmp(&b.began)));
    let job = stands.last().map(|last| (last.is_distributed, last.ranks));
    let mut latest = BTreeMap::new();
    for stand in stands.into_iter().filter(|it| Some((it.is_distributed, it.ranks)) == job) {
        let earlier = latest.insert(stand.rank, stand);
        // Two jobs that run at once cannot be told apart.
        if earlier.is_some_and(|it| it.ended_at().is_none()) {
            return Vec::new();
        }
    }
    latest.into_values().collect()
}

/// Notes which of this machine's ranks have gone. Each holds a lock for as long as it lives.
pub fn note_the_gone(machine: &Path) {
    for path in files(machine).filter(|path| !path.with_extension("gone").exists()) {
        let is_free =
            File::open(path.with_extension("life")).is_ok_and(|it| it.try_lock_shared().is_ok());
        if is_free && read_one(&path).is_some_and(|it| it.host == launch::host()) {
            _ = folder::write_json(&path.with_extension("gone"), &now());
        }
    }
}
