//! One loop under the census and the heap profiler.
//!
//! The whole run is measured by the allocator's own count, which costs next to nothing. dhat then
//! repeats as much of it as it needs to confirm the count, or to name the lines that grew.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use shardcheck_model::Program;

use crate::finding::{Finding, Kind};
use crate::heap::Profile;
use crate::oracle::bound;
use crate::pytorch::Judge;
use crate::report::Figure;
use crate::runner::soak::{Budget, Profiling, Soak};
use crate::runner::timeline::Timeline;
use crate::runner::{Launch, Stop};
use crate::target::{Census, Measure};
use crate::{
    Growth, HeapSite, PythonMemory, Series, Site, SteadyState, TargetKind, Verdict, Verifier,
};

/// The fewest steps over which dhat confirms that nothing grows.
const MIN_CONFIRMED_STEPS: u64 = 16;

/// The answer of [`Verifier::leak`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeakOutcome {
    /// A pass means that the loop is bounded.
    pub verdict: Verdict,
    /// The figures behind it.
    pub measured: Measured,
}

/// What a loop held and how that grew. Counts are those of the rank that holds the most.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// The steps that ran: more than the loop's count if it was too short to tell, and fewer if a
    /// leak was plain.
    pub steps: u64,
    /// Why the loop is bounded, if it is.
    pub steady_state: Option<SteadyState>,
    /// The growth over the second half of the run.
    pub growth_per_step: Option<Growth>,
    /// Live specs after the last step.
    pub specs: Held,
    /// References to them.
    pub spec_references: Held,
    /// Entries of the propagation cache.
    pub cache_entries: Held,
    /// The growth of the heap as dhat saw it.
    pub profiled: Option<Profiled>,
    /// The lines of the runtime whose allocations grew, largest first.
    pub sites: Vec<Site>,
    /// The model's bound on each count of the census after the first step, if the cache were full.
    pub bounds: BTreeMap<String, usize>,
    /// The heap allocations of all ranks, over the second half of the run.
    pub allocations_per_step: Option<f64>,
    /// The sizes of the busiest rank's collectives, over the second half of the run.
    pub collective_bytes_per_step: Option<f64>,
    /// The peak of the profiled heap, with the buffers that lie in it. It needs a profile's file.
    pub peak_heap_bytes: Option<u64>,
    /// All sites of that profile, the largest at the peak first.
    pub heap_sites: Vec<HeapSite>,
    /// The counts over the steps.
    pub series: Series,
    /// What a process of PyTorch held. It has no bounds, and none of the figures from dhat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonMemory>,
}

/// A count and its bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Held {
    /// The count.
    pub live: usize,
    /// The most that the model allows.
    pub bound: usize,
}

/// A window of steps under dhat.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profiled {
    /// The steps before it.
    pub from_step: u64,
    /// The steps at its end.
    pub to_step: u64,
    /// The growth of the heap over it, without tensor buffers.
    pub heap_bytes_per_step: f64,
}

impl Measured {
    fn of(soak: &Soak) -> Self {
        let limits = bound::limits(&soak.bound, &soak.held);
        let held = |measure| Held { live: soak.held[measure], bound: limits[measure] };
        let loosest = bound::limits(&soak.first_bound, &Census::from_fn(|_| usize::MAX));
        let bounds = Measure::ALL.into_iter().filter(|&each| loosest[each] < usize::MAX);
        let timeline = soak.timeline.as_ref();
        Self {
            steps: soak.steps,
            growth_per_step: soak.history.growth().map(|(_, _, growth)| growth),
            specs: held(Measure::Specs),
            spec_references: held(Measure::SpecReferences),
            cache_entries: held(Measure::CacheEntries),
            bounds: bounds.map(|each| (each.name().to_owned(), loosest[each])).collect(),
            allocations_per_step: timeline.and_then(Timeline::allocations_per_step),
            collective_bytes_per_step: timeline.and_then(Timeline::collective_bytes_per_step),
            series: timeline.map(Timeline::series).unwrap_or_default(),
            ..Self::default()
        }
    }

    fn add_heap_sites(&mut self, profile: Option<&Path>) -> Result<(), Stop> {
        if let Some(file) = profile {
            self.heap_sites = read(file)?.sites();
            self.peak_heap_bytes = Some(self.heap_sites.iter().map(|site| site.peak_bytes).sum());
        }
        Ok(())
    }
}

fn read(profile: &Path) -> Result<Profile, Stop> {
    let failure = |error| format!("dhat could not write {}: {error}", profile.display());
    Profile::read(profile).map_err(|error| Stop::Unchecked(failure(error)))
}

impl Verifier {
    /// Tells whether a loop is bounded for any number of steps. No values are compared. dhat's
    /// profile is written to `profile`, and `progress` gets the steps done.
    pub fn leak(
        &mut self,
        program: &Program,
        profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        if self.options.target == TargetKind::Torch && !program.body().is_empty() {
            return Judge(&self.options).leak(program, progress);
        }
        let mut soak = Soak::new(program, Budget::thorough(program));
        soak.timeline = Some(Timeline::default());
        let result = if program.body().is_empty() {
            Err(Stop::Unchecked("the program has no loop".to_owned()))
        } else {
            let launch = Launch::new(program, &self.options);
            launch.run(&mut *self.target, |session| soak.run(session, progress))
        };
        let mut measured = Measured::of(&soak);
        let verdict = match result {
            Ok((Some(open), _)) => Verdict::Unchecked(open),
            Ok((None, _)) => {
                let confirmed = self.confirm(program, &soak, profile, &mut measured);
                confirmed.map_or_else(Verdict::from, |()| Verdict::Pass)
            }
            Err(Stop::Finding(mut finding)) if finding.kind == Kind::Leak => {
                finding
                    .notes
                    .extend(measured.growth_per_step.map(|growth| format!("per step: {growth}")));
                if let Err(stop) = self.explain(program, &soak, profile, &mut measured) {
                    finding.notes.push(format!("the heap profile is {}", Verdict::from(stop)));
                }
                finding.name_sites(&measured.sites);
                Verdict::Fail(finding)
            }
            Err(stop) => self.blame(program, stop),
        };
        LeakOutcome { verdict, measured }
    }

    /// Writes dhat's profile of the statements before the loop, or of a program that has none.
    pub fn profile_start(&mut self, program: &Program, file: &Path) -> Verdict {
        if self.options.target == TargetKind::Torch {
            return Verdict::Unchecked("dhat cannot profile PyTorch".to_owned());
        }
        let profiled = self.profile(program, Profiling { until_step: 0, file: Some(file) });
        profiled.map_or_else(Verdict::from, |_| Verdict::Pass)
    }

    fn confirm(
        &mut self,
        program: &Program,
        soak: &Soak,
        file: Option<&Path>,
        measured: &mut Measured,
    ) -> Result<(), Stop> {
        if measured.growth_per_step.is_none_or(|growth| growth.heap_bytes.is_none()) {
            let reason = "the census is steady, but the heap needs `shardcheck::Allocator`";
            return Err(Stop::Unchecked(reason.to_owned()));
        }
        let until_step = soak.history.first_flat_window(MIN_CONFIRMED_STEPS).unwrap_or(soak.steps);
        measured.profiled = self.profile(program, Profiling { until_step, file })?;
        measured.add_heap_sites(file)?;
        if let Some(profiled) = measured.profiled.filter(|each| each.heap_bytes_per_step > 0.0) {
            let rate = Figure(profiled.heap_bytes_per_step);
            let message = format!("heap bytes grow by {rate} per step under dhat");
            return Err(Finding::new(Kind::Leak, message).about("heap bytes").into());
        }
        measured.steady_state = soak.steady_state;
        Ok(())
    }

    /// Runs are deterministic, so what a longer one holds beyond a shorter one is what grew.
    fn explain(
        &mut self,
        program: &Program,
        soak: &Soak,
        file: Option<&Path>,
        measured: &mut Measured,
    ) -> Result<(), Stop> {
        let Some((from, to, Growth { heap_bytes: Some(bytes), buffers_in_use, .. })) =
            soak.history.growth()
        else {
            return Ok(());
        };
        let folder = tempfile::tempdir().map_err(|error| Stop::Unchecked(error.to_string()))?;
        let [early, late] = ["early.json", "late.json"].map(|name| folder.path().join(name));
        let kept = file.or((bytes > 0.0).then_some(&late));
        measured.profiled = self.profile(program, Profiling { until_step: to, file: kept })?;
        measured.add_heap_sites(file)?;
        if let Some(late) = kept.filter(|_| bytes > 0.0) {
            self.profile(program, Profiling { until_step: from, file: Some(&early) })?;
            measured.sites = read(late)?.grown_since(&read(&early)?, to - from);
            // Buffers that only grow with the shapes would hide the leak.
            measured.sites.retain(|site| buffers_in_use > 0.0 || !site.is_buffer());
        }
        Ok(())
    }

    fn profile(
        &mut self,
        program: &Program,
        profiling: Profiling<'_>,
    ) -> Result<Option<Profiled>, Stop> {
        let mut soak = Soak::new(program, Budget::thorough(program));
        let launch = Launch::new(program, &self.options);
        match launch.run(&mut *self.target, |session| soak.profile(session, profiling)) {
            // The leak that is being profiled also shows at teardown.
            Ok(_) | Err(Stop::Finding(_)) => {}
            Err(stop) => return Err(stop),
        }
        Ok(soak.history.growth().and_then(|(from_step, to_step, growth)| {
            Some(Profiled { from_step, to_step, heap_bytes_per_step: growth.heap_bytes? })
        }))
    }
}
