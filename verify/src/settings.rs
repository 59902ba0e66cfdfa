//! How programs are run, whatever the target.

use shardcheck_report::base::interrupt::Interrupt;

/// The settings of a [`Verifier`](crate::Verifier) or a [`Search`](crate::Search).
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Decides the tensors that have no `seed=`, the schedule of the ranks, and the extra runs.
    pub seed: u64,
    /// Compare on a thread per rank, rather than on coroutines under a seeded scheduler.
    pub threads: bool,
    /// Accept statements that every runtime must reject, and check that the target does.
    pub ill_shaped: bool,
    /// Which programs get more than one run.
    pub extras: Extras,
    /// Ends the work early, as unchecked.
    pub interrupt: Interrupt,
}

/// Which programs get the extra runs: a replay under another schedule, a replay on threads, an
/// injected failure, and a leak check that extends the loop until it is known to be bounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extras {
    /// No program gets any.
    Never,
    /// Each kind of extra run is made for a share of the seeds, and every long loop is checked for
    /// leaks.
    #[default]
    Sampled,
    /// Every program gets them all.
    Always,
    /// Every program gets all but the leak check, for a caller that runs [`leak`](crate::Verifier::leak) itself.
    AllButLeakCheck,
}
