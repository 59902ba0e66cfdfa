//! Finds leaks in a loop from the ranks' exact resource counts and the heap profiler.
//!
//! The whole run is measured by the allocator's own count, which costs next to nothing. dhat then
//! repeats as much of it as it needs to confirm the count, or to name the lines that grew.

use std::path::Path;

use shardcheck_model::Program;
use shardcheck_report::Kind;
use shardcheck_report::base::figures::Figure;
use shardcheck_report::growth::{Growth, Held, Measured, Profiled};

use super::Stateless;
use crate::contract::{Census, Measure};
use crate::finding::{Finding, LeakOutcome, Verdict};
use crate::heap::{Profile, Profiler, Sources};
use crate::judge::Judge;
use crate::oracle::bound;
use crate::run::{Launch, Stop};
use crate::soak::Soak;
use crate::soak::census::{Budget, CensusGauge};
use crate::soak::timeline::Timeline;

/// The fewest steps over which dhat confirms that nothing grows.
const MIN_CONFIRMED_STEPS: u64 = 16;

fn measurements(gauge: &CensusGauge) -> Measured {
    let limits = bound::limits(&gauge.bound, &gauge.held);
    let held = |measure| Held { live: gauge.held[measure], bound: limits[measure] };
    let loosest = bound::limits(&gauge.first_bound, &Census::from_fn(|_| usize::MAX));
    let bounds = Measure::ALL.into_iter().filter(|&each| loosest[each] < usize::MAX);
    let timeline = gauge.timeline.as_ref();
    Measured {
        steps: gauge.steps,
        visible_period: gauge.history.visible_period(),
        growth_per_step: gauge.history.growth().map(|(_, _, growth)| growth),
        specs: held(Measure::Specs),
        spec_references: held(Measure::SpecReferences),
        cache_entries: held(Measure::CacheEntries),
        bounds: bounds.map(|each| (each.name().to_owned(), loosest[each])).collect(),
        allocations_per_step: timeline.and_then(Timeline::allocations_per_step),
        collective_bytes_per_step: timeline.and_then(Timeline::collective_bytes_per_step),
        series: timeline.map(Timeline::series).unwrap_or_default(),
        ..Measured::default()
    }
}

fn add_heap_sites(
    measured: &mut Measured,
    profile: Option<&Path>,
    sources: &'static Sources,
) -> Result<(), Stop> {
    if let Some(file) = profile {
        measured.heap_sites = read(file, sources)?.sites();
        measured.peak_heap_bytes =
            Some(measured.heap_sites.iter().map(|site| site.peak_bytes).sum());
    }
    Ok(())
}

fn read(profile: &Path, sources: &'static Sources) -> Result<Profile, Stop> {
    let failure = |error| format!("dhat could not write {}: {error}", profile.display());
    Profile::read(profile, sources).map_err(|error| Stop::Unchecked(failure(error)))
}

impl Stateless<'_> {
    pub(super) fn soak(
        &self,
        program: &Program,
        profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        if !self.0.capabilities.has_census {
            return LeakOutcome::unchecked(format!("{} keeps no census", self.0.capabilities.name));
        }
        let mut gauge = CensusGauge::new(program, Budget::thorough(program));
        gauge.timeline = Some(Timeline::default());
        let launch = Launch::new(program, self.0);
        let result =
            launch.run(|session| Soak::new(program).run_whole(session, &mut gauge, progress));
        let mut measured = measurements(&gauge);
        let verdict = match result {
            Ok((Some(open), _)) => Verdict::Unchecked(open),
            Ok((None, _)) => {
                let confirmed = self.confirm(program, &gauge, profile, &mut measured);
                measured.steady_state = gauge.steady_state.filter(|_| confirmed.is_ok());
                confirmed.map_or_else(Verdict::from, |()| Verdict::Pass)
            }
            Err(Stop::Finding(mut finding)) if finding.kind == Kind::Leak => {
                finding.notes.extend(
                    measured
                        .growth_per_step
                        .filter(Growth::is_any)
                        .map(|growth| format!("per step: {growth}")),
                );
                if let Err(stop) = self.explain(program, &gauge, profile, &mut measured) {
                    finding.notes.push(format!("the heap profile is {}", Verdict::from(stop)));
                }
                finding.name_sites(&measured.sites);
                Verdict::Fail(finding)
            }
            Err(stop) => self.blame(program, stop),
        };
        LeakOutcome { verdict, measured }
    }

    /// Confirms under dhat that the heap of a passing loop does not grow.
    fn confirm(
        &self,
        program: &Program,
        gauge: &CensusGauge,
        file: Option<&Path>,
        measured: &mut Measured,
    ) -> Result<(), Stop> {
        let Some(sources) = self.0.capabilities.heap_sources else { return Ok(()) };
        if measured.growth_per_step.is_none_or(|growth| growth.heap_bytes.is_none()) {
            let reason = "the census is steady, but the heap needs `shardcheck::Allocator`";
            return Err(Stop::Unchecked(reason.to_owned()));
        }
        let until_step =
            gauge.history.first_flat_window(MIN_CONFIRMED_STEPS).unwrap_or(gauge.steps);
        measured.profiled = self.profile(program, until_step, file)?;
        add_heap_sites(measured, file, sources)?;
        if let Some(profiled) = measured.profiled.filter(|each| each.heap_bytes_per_step > 0.0) {
            let rate = Figure(profiled.heap_bytes_per_step);
            let message = format!("heap bytes grow by {rate} per step under dhat");
            return Err(Finding::new(Kind::Leak, message).about("heap bytes").into());
        }
        Ok(())
    }

    /// Finds the lines that leaked. Runs are deterministic, so what a longer run holds beyond a
    /// shorter one is what grew.
    fn explain(
        &self,
        program: &Program,
        gauge: &CensusGauge,
        file: Option<&Path>,
        measured: &mut Measured,
    ) -> Result<(), Stop> {
        let (
            Some((from, to, Growth { heap_bytes: Some(bytes), buffers_in_use, .. })),
            Some(sources),
        ) = (gauge.history.growth(), self.0.capabilities.heap_sources)
        else {
            return Ok(());
        };
        let folder = tempfile::tempdir().map_err(|error| Stop::Unchecked(error.to_string()))?;
        let [early, late] = ["early.json", "late.json"].map(|name| folder.path().join(name));
        let kept = file.or((bytes > 0.0).then_some(&late));
        measured.profiled = self.profile(program, to, kept)?;
        add_heap_sites(measured, file, sources)?;
        if let Some(late) = kept.filter(|_| bytes > 0.0) {
            self.profile(program, from, Some(&early))?;
            measured.sites = read(late, sources)?.grown_since(&read(&early, sources)?, to - from);
            // Buffers that only grow with the shapes would hide the leak.
            measured.sites.retain(|site| buffers_in_use > 0.0 || !sources.is_buffer(site));
        }
        Ok(())
    }

    /// Runs a soak's steps again under dhat, up to the end of one of its windows and with no verdict.
    pub(super) fn profile(
        &self,
        program: &Program,
        until_step: u64,
        file: Option<&Path>,
    ) -> Result<Option<Profiled>, Stop> {
        let mut gauge = CensusGauge::new(program, Budget::thorough(program));
        gauge.only_until = Some(until_step);
        let profiled = Launch::new(program, self.0).run(|session| {
            // The profile ends while the ranks still hold everything.
            let _profiler = Profiler::start(file);
            Soak::new(program).run(session, &mut gauge, &|_| {})
        });
        match profiled {
            // The leak that is being profiled also shows at teardown.
            Ok(_) | Err(Stop::Finding(_)) => {}
            Err(stop) => return Err(stop),
        }
        Ok(gauge.history.growth().and_then(|(from_step, to_step, growth)| {
            Some(Profiled { from_step, to_step, heap_bytes_per_step: growth.heap_bytes? })
        }))
    }
}
