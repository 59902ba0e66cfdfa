//! The steps by which a command ends its job, without running any more of it and without cutting a
//! save short.
//!
//! 1. After its last step, a rank holds its training thread and sets [`Flag::Held`].
//! 2. Once all of this machine's ranks are held, the command sets [`Flag::Ending`] and waits for the
//!    saves that are under way. A hung job, and what a failed one has left running, start here.
//! 3. It sets [`Flag::Saved`]. The held ranks wait for those of the other machines, through the job's
//!    store, and then say that they are ready.
//! 4. It stops every process, waits until the commands that share its `--out` have too, and kills them.

use std::path::Path;
use std::time::{Duration, Instant};

use super::folder::{self, Flag};
use super::hang::{self, RankStatus};
use super::launch::Job;
use super::run::Run;
use super::saves::SaveWait;
use super::settings::Settings;
use super::words;

/// How long ranks may outlive their launcher's SIGTERM, since they may be about to save a
/// checkpoint. torchrun waits for the same time.
const SIGNAL_GRACE: Duration = Duration::from_secs(30);
/// A save cannot finish once `resume` has kept one of its ranks from overwriting a file.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// The user is told of a wait for other ranks once it has lasted this long.
const NOTICEABLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// A rank has taken the steps that were asked for.
    Steps,
    /// The job hangs, or another machine is ending it.
    Wanted,
    /// The command has exited, and left processes behind.
    Leftovers,
}

enum Phase {
    Ranks,
    Saves(SaveWait),
    OtherMachines,
}

pub struct Ending {
    pub reason: Reason,
    phase: Phase,
    since: Instant,
    has_announced: bool,
}

impl Ending {
    pub fn new(reason: Reason) -> Self {
        Self { reason, phase: Phase::Ranks, since: Instant::now(), has_announced: false }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since, self.has_announced) = (phase, Instant::now(), false);
    }

    /// Advances through the phases, and returns whether the job may be killed now.
    pub fn poll(&mut self, settings: &Settings, folder: &Path, job: &Job, run: &mut Run) -> bool {
        let (waited, processes) = (self.since.elapsed(), job.processes());
        let statuses = hang::rank_statuses(folder);
        let alive = || statuses.iter().filter(|status| status.gone_at.is_none());
        match &mut self.phase {
            Phase::Ranks => {
                let (is_awaited, limit): (fn(&RankStatus) -> bool, _) = match self.reason {
                    Reason::Steps => (|status| status.end.is_none(), settings.stall),
                    Reason::Leftovers if job.exit.stopped_by.is_some() => (|_| true, SIGNAL_GRACE),
                    Reason::Leftovers | Reason::Wanted => (|_| false, Duration::ZERO),
                };
                let mut late: Vec<_> =
                    alive().filter(|status| is_awaited(status)).map(|status| status.rank).collect();
                late.sort_unstable();
                if late.is_empty() || waited > limit {
                    let is_refused = !folder::files(folder, "refused").is_empty();
                    let limit = if is_refused { AFTER_REFUSAL } else { settings.save_timeout };
                    let wait = SaveWait::start(folder, limit, settings.answer_delay());
                    self.enter(Phase::Saves(wait));
                } else {
                    self.announce(settings, &words::ranks(&late));
                }
            }
            Phase::Saves(wait) => {
                if wait.poll(folder, &processes, settings.announce) {
                    wait.finish(run);
                    Flag::Saved.set(folder);
                    self.enter(Phase::OtherMachines);
                }
            }
            Phase::OtherMachines => {
                let is_waiting = |status: &RankStatus| status.is_held() && !status.is_ready;
                if !alive().any(is_waiting) || waited > settings.save_timeout + settings.stall {
                    return true;
                }
                self.announce(settings, "the other ranks and their saves");
            }
        }
        self.reason == Reason::Leftovers && processes.is_empty()
    }

    /// Records the unfinished saves when the user interrupts the wait.
    pub fn cut_short(&self, run: &mut Run) {
        if let Phase::Saves(wait) = &self.phase {
            wait.finish(run);
        }
    }

    fn announce(&mut self, settings: &Settings, awaited: &str) {
        if self.since.elapsed() > NOTICEABLE && !std::mem::replace(&mut self.has_announced, true) {
            (settings.announce)(&format!("waiting for {awaited} before ending the job"));
        }
    }
}
