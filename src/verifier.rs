//! One program under every oracle.

use std::path::Path;

use shardcheck_model::Program;

use crate::coverage::Coverage;
use crate::pytorch::TorchJudge;
use crate::runner::{Launch, Stop, bench};
use crate::runtime::RuntimeJudge;
use crate::target::{self, Schedule, Target};
use crate::{Case, Finding, LeakOutcome, Options, Outcome, TargetKind, Timing, Verdict};

/// Runs programs on a target and judges them. Keep one for many programs.
pub struct Verifier {
    options: Options,
    pub(crate) target: Box<dyn Target>,
    coverage: Coverage,
}

/// What it takes to trust a verdict on a kind of target. [`Verifier`] describes the methods.
pub(crate) trait Judge {
    fn verify(&mut self, program: &Program, coverage: &mut Coverage) -> Outcome;

    fn verify_steered(&mut self, program: &mut Program, coverage: &mut Coverage) -> Outcome {
        self.verify(program, coverage)
    }

    fn shrink(&mut self, program: &Program, finding: &Finding) -> Case;

    fn recurrence(&mut self, candidate: &Program, finding: &Finding) -> Option<Finding>;

    /// The program has a loop.
    fn leak(
        &mut self,
        program: &Program,
        profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome;

    fn profile_start(&mut self, program: &Program, file: &Path) -> Verdict;

    /// The verdict on a run without values that ended early.
    fn blame(&self, program: &Program, stop: Stop) -> Verdict;
}

impl Verifier {
    /// A verifier of the target that the options name.
    pub fn new(options: Options) -> Self {
        Self { target: target::open(&options), options, coverage: Coverage::default() }
    }

    /// Its options.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Replaces [`Options::seed`].
    pub fn set_seed(&mut self, seed: u64) {
        self.options.seed = seed;
    }

    /// Replaces [`Options::ill_shaped`].
    pub fn set_ill_shaped(&mut self, ill_shaped: bool) {
        self.options.ill_shaped = ill_shaped;
    }

    /// What the programs so far have reached.
    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    pub(crate) fn take_coverage(&mut self) -> Coverage {
        std::mem::take(&mut self.coverage)
    }

    fn judge(&mut self) -> (Box<dyn Judge + '_>, &mut Coverage) {
        let Self { options, target, coverage } = self;
        match options.target {
            TargetKind::Torch => (Box::new(TorchJudge(options)), coverage),
            _ => (Box::new(RuntimeJudge { options, target: &mut **target }), coverage),
        }
    }

    /// Runs a program against the model, under every oracle. A mistake in the program is found when
    /// it is reached; [`Program::validate_for_evaluation`] finds it sooner, and checks the cost too.
    pub fn verify(&mut self, program: &Program) -> Outcome {
        let (mut judge, coverage) = self.judge();
        judge.verify(program, coverage)
    }

    /// For a generated program, which loses the statements that would only show a known cause again.
    pub(crate) fn verify_steered(&mut self, program: &mut Program) -> Outcome {
        let (mut judge, coverage) = self.judge();
        judge.verify_steered(program, coverage)
    }

    /// The smallest program that can be found with the same kind of finding. A leak in a loop also
    /// gets the source lines that allocated it.
    pub fn shrink(&mut self, program: &Program, finding: &Finding) -> Case {
        self.judge().0.shrink(program, finding)
    }

    /// The finding of the same kind that a changed program shows in the same run, if it does.
    pub fn recurrence(&mut self, candidate: &Program, finding: &Finding) -> Option<Finding> {
        self.judge().0.recurrence(candidate, finding)
    }

    /// Tells whether a loop is bounded for any number of steps. No values are compared. dhat's
    /// profile is written to `profile`, and `progress` gets the steps done.
    pub fn leak(
        &mut self,
        program: &Program,
        profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        if program.body().is_empty() {
            let verdict = Verdict::Unchecked("the program has no loop".to_owned());
            return LeakOutcome { verdict, measured: Default::default() };
        }
        self.judge().0.leak(program, profile, progress)
    }

    /// Writes dhat's profile of the statements before the loop, or of a program that has none.
    pub fn profile_start(&mut self, program: &Program, file: &Path) -> Verdict {
        self.judge().0.profile_start(program, file)
    }

    /// Times a loop on a thread per rank. `progress` gets the steps done.
    pub fn bench(
        &mut self,
        program: &Program,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Timing, Verdict> {
        let launch = Launch { schedule: Schedule::Threads, ..Launch::new(program, &self.options) };
        match launch.run(&mut *self.target, |session| bench::run(session, progress)) {
            Ok((timing, _)) => Ok(timing),
            Err(stop) => Err(self.judge().0.blame(program, stop)),
        }
    }
}
