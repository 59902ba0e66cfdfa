//! One loop under the census and the heap profiler.
//!
//! The whole run is measured by the allocator's own count, which costs next to nothing. dhat then
//! repeats as much of it as it needs to confirm the count, or to name the lines that grew.

use std::path::Path;

use shardcheck_model::Program;

use super::RuntimeJudge;
use crate::figures::Figure;
use crate::finding::{Finding, Kind};
use crate::heap::Profile;
use crate::oracle::bound;
use crate::runner::soak::{Budget, Profiling, Soak};
use crate::runner::timeline::Timeline;
use crate::runner::{Launch, Stop};
use crate::target::{Census, Measure};
use crate::verifier::Judge;
use crate::{Growth, Held, LeakOutcome, Measured, Profiled, Verdict};

/// The fewest steps over which dhat confirms that nothing grows.
const MIN_CONFIRMED_STEPS: u64 = 16;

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

impl RuntimeJudge<'_> {
    pub(super) fn soak(
        &mut self,
        program: &Program,
        profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        let mut soak = Soak::new(program, Budget::thorough(program));
        soak.timeline = Some(Timeline::default());
        let launch = Launch::new(program, self.options);
        let result = launch.run(self.target, |session| soak.run(session, progress));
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

    pub(super) fn profile(
        &mut self,
        program: &Program,
        profiling: Profiling<'_>,
    ) -> Result<Option<Profiled>, Stop> {
        let mut soak = Soak::new(program, Budget::thorough(program));
        let launch = Launch::new(program, self.options);
        match launch.run(self.target, |session| soak.profile(session, profiling)) {
            // The leak that is being profiled also shows at teardown.
            Ok(_) | Err(Stop::Finding(_)) => {}
            Err(stop) => return Err(stop),
        }
        Ok(soak.history.growth().and_then(|(from_step, to_step, growth)| {
            Some(Profiled { from_step, to_step, heap_bytes_per_step: growth.heap_bytes? })
        }))
    }
}
