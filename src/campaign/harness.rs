//! The side of a campaign that runs inside a fuzz target. It knows no fuzz engine.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use arbitrary::Unstructured;
use shardcheck_model::Program;
use shardcheck_report::base::files::replace;
use shardcheck_verify::contract::Target;
use shardcheck_verify::heap::keeping_spare_blocks;
use shardcheck_verify::program::generate;
use shardcheck_verify::results::{Report, add_search};
use shardcheck_verify::{Searched, Settings, Verifier};

use crate::Options;

pub(super) const FAULT_VARIABLE: &str = "SHARDCHECK_INJECT";
/// Names the folder for inputs that have a finding. When it is set, a finding does not end the process.
pub(super) const SUSPECTS_VARIABLE: &str = "SHARDCHECK_SUSPECTS";
/// Names the file to which a report of the programs that ran is written at exit.
pub(super) const TALLY_VARIABLE: &str = "SHARDCHECK_TALLY";
/// When it is set, an input is a program's text, and its value is the seed to run that with.
pub(super) const TEXT_SEED_VARIABLE: &str = "SHARDCHECK_TEXT_SEED";
/// The marker before a finding's cause, on standard error and in the name of its input's file.
pub(super) const FINDING_MARK: &str = "finding=";

/// Runs a fuzz engine's inputs as programs, under every oracle. `SHARDCHECK_INJECT` names a fault.
pub struct Harness {
    verifier: Verifier,
    generator: generate::Options,
    tally: Searched,
    suspects: Option<PathBuf>,
    text_seed: Option<u64>,
    causes: BTreeSet<String>,
    reuses_heap_blocks: bool,
}

/// The program that a fuzz input stands for, and the seed to run it with.
pub(super) fn decode(
    generator: &mut generate::Options,
    kind: generate::Kind,
    input: &[u8],
) -> (Program, u64) {
    let mut bytes = Unstructured::new(input);
    let seed = bytes.arbitrary::<u16>().unwrap_or(0).into();
    generator.kind = Some(kind);
    (generator.program(&mut bytes), seed)
}

impl Harness {
    /// Takes its settings from the environment, since the engine owns the command line.
    ///
    /// # Panics
    /// If `SHARDCHECK_INJECT` names no fault.
    pub fn from_env() -> Self {
        let parse =
            |name: String| name.parse().unwrap_or_else(|error| panic!("{FAULT_VARIABLE}: {error}"));
        let fault = env::var(FAULT_VARIABLE).ok().map(parse);
        Self::sharing(Options { fault, ..Options::default() }.open_target())
    }

    /// The same for [your own runtime](crate::contract), with programs that suit it.
    pub fn with_target(target: impl Target + 'static) -> Self {
        Self::sharing(Arc::new(target))
    }

    fn sharing(target: Arc<dyn Target>) -> Self {
        let capabilities = target.capabilities();
        let settings =
            Settings { ill_shaped: capabilities.rejects_mistakes, ..Settings::default() };
        Self {
            verifier: Verifier::with_target(target, settings),
            generator: generate::Options::suiting(&capabilities),
            tally: Searched::default(),
            suspects: env::var_os(SUSPECTS_VARIABLE).map(PathBuf::from),
            text_seed: env::var(TEXT_SEED_VARIABLE).ok().and_then(|seed| seed.parse().ok()),
            causes: BTreeSet::new(),
            reuses_heap_blocks: false,
        }
    }

    /// Lets [`Allocator`](crate::Allocator) reuse freed blocks within a program, which is faster. Leave
    /// it off under a sanitizer, from which it would hide a use after free.
    #[must_use]
    pub fn reuse_heap_blocks(mut self, reuses_heap_blocks: bool) -> Self {
        self.reuses_heap_blocks = reuses_heap_blocks;
        self
    }

    /// Whether the input had no finding, and so may join the corpus.
    ///
    /// # Panics
    /// On a finding outside a campaign, with the shrunk program. That is how an engine learns of it.
    pub fn check(&mut self, kind: generate::Kind, input: &[u8]) -> bool {
        let (program, seed) = match self.text_seed.map(|seed| (Program::parse_bytes(input), seed)) {
            None => decode(&mut self.generator, kind, input),
            Some((Ok(program), seed)) => (program, seed),
            Some((Err(_), _)) => return false,
        };
        self.verifier.set_seed(seed);
        let mut verify = || self.verifier.verify(&program);
        let outcome = if self.reuses_heap_blocks { keeping_spare_blocks(verify) } else { verify() };
        self.tally.count(&outcome);
        let Some(finding) = outcome.finding() else { return true };
        *self.tally.hits.entry(finding.cause.clone()).or_default() += 1;
        let marked = format!("{FINDING_MARK}{}", finding.cause);
        match &self.suspects {
            // The campaign shrinks the program later, where the engine's time limit does not apply.
            Some(_) if self.causes.contains(&finding.cause) => {}
            Some(folder) if replace(&folder.join(&marked), input).is_ok() => {
                self.causes.insert(finding.cause.clone());
            }
            _ if self.text_seed.is_some() => panic!("{marked}\n{finding}"),
            _ => {
                let case = self.verifier.shrink(&program, finding);
                panic!("{marked}\n{}\nwith --seed {}:\n{}", case.finding, case.seed, case.program);
            }
        }
        false
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        let Some(file) = env::var_os(TALLY_VARIABLE) else { return };
        self.tally.coverage = self.verifier.take_coverage();
        let mut report = Report::default();
        add_search(&mut report, 0, &self.tally);
        // If this fails, the campaign only reports less coverage than there was.
        _ = serde_json::to_vec(&report).map(|bytes| replace(file.as_ref(), &bytes));
    }
}
