//! The state of a running campaign: which task gets the next slice of time, and what the slices found.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use shardcheck_pytorch::ops::Ops;
use shardcheck_report::{REPORT_FILE, ReportError, ReportedFinding, Status, Workload};
use shardcheck_verify::results::Random;
use shardcheck_verify::seed::derive_seed;

use super::index::Change;
use super::{
    Activity, Campaign, CampaignError, CampaignSettings, Earlier, Event, Report, Result, Task,
    merge,
};

/// Slices are short enough for the smallest share to get this many.
const FEWEST_TURNS: f64 = 3.0;
/// libFuzzer counts whole seconds, and a kill costs what the running slices have not yet reported.
const SHORTEST_SLICE: Duration = Duration::from_secs(1);
const LONGEST_SLICE: Duration = Duration::from_secs(300);
/// The folder for the reports of the campaigns that finished before this one.
const FINISHED: &str = "finished";
const UNFINISHED: &str = "the campaign has not finished; the same command goes on with it";

/// What a slice did. Its findings go to the journal as they come.
#[derive(Default)]
pub struct Tally {
    pub executions: u64,
    /// The counts and coverage of the executions that were programs.
    pub programs: Random,
    /// The programs that PyTorch declined, by reason.
    pub refusals: BTreeMap<String, u64>,
    /// The edges of code that a fuzz target had reached, and when.
    pub edges: Vec<(Instant, u64)>,
    pub corpus: Option<u64>,
    pub workload: Option<Workload>,
    pub ops: Option<Ops>,
}

/// The next slice to run.
pub struct Turn {
    pub task: Task,
    pub seed: u64,
    pub length: Duration,
}

pub struct Journal<'a> {
    settings: &'a CampaignSettings,
    listen: &'a (dyn Fn(Event<'_>) + Sync),
    start: Instant,
    /// The time of the runs that this one resumes.
    earlier: Duration,
    state: Mutex<State>,
}

struct State {
    /// The report so far. `save` adds the `campaign` field and the verdict.
    report: Report,
    campaign: Campaign,
    /// The tasks that can run, each with the time of its running slices.
    tasks: Vec<(Task, Duration)>,
    /// For a cause that a fuzz target reports, the one that its program had after shrinking.
    aliases: BTreeMap<String, String>,
}

impl State {
    fn activity(&mut self, task: Task) -> &mut Activity {
        merge::activity(&mut self.campaign, task.name())
    }
}

impl<'a> Journal<'a> {
    pub fn open(
        settings: &'a CampaignSettings,
        mut tasks: Vec<Task>,
        listen: &'a (dyn Fn(Event<'_>) + Sync),
    ) -> Result<Self> {
        let fresh = Campaign {
            seed: settings.options.seed,
            fault: settings.options.fault.map(|fault| fault.name().to_owned()),
            shards: vec![settings.shard.0],
            shard_count: settings.shard.1,
            started: Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
            ..Campaign::default()
        };
        let (report, mut campaign) = start_from(settings, fresh)?;
        merge::add_commits(&mut campaign, settings.commit.clone());
        campaign.budget_seconds = settings.time.as_secs_f64();
        tasks.iter().for_each(|task| _ = merge::activity(&mut campaign, task.name()));
        // Machines with little time then start with different tasks.
        let first = (settings.shard.0 as usize).saturating_sub(1) % tasks.len();
        tasks.rotate_left(first);
        let earlier = Duration::try_from_secs_f64(report.seconds).unwrap_or_default();
        let tasks = tasks.into_iter().map(|task| (task, Duration::ZERO)).collect();
        let state = Mutex::new(State { report, campaign, tasks, aliases: BTreeMap::new() });
        let journal = Self { settings, listen, start: Instant::now(), earlier, state };
        journal.save(&journal.state())?;
        Ok(journal)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn clock(&self, at: Instant) -> Duration {
        self.earlier + at.saturating_duration_since(self.start)
    }

    /// A slice for the task that is furthest behind its share, while there is time.
    pub fn next_turn(&self) -> Option<Turn> {
        let State { campaign, tasks, .. } = &mut *self.state();
        let left = self.settings.time.saturating_sub(self.clock(Instant::now()));
        let weights: f64 = tasks.iter().map(|(task, _)| task.weight()).sum();
        let length =
            self.settings.time.as_secs_f64() * self.settings.jobs as f64 / (weights * FEWEST_TURNS);
        let length = Duration::from_secs_f64(length.min(LONGEST_SLICE.as_secs_f64()));
        let length = length.min(left).max(SHORTEST_SLICE);
        let share = |(task, running): &(Task, Duration)| {
            let done = campaign.activities.iter().find(|each| each.name == task.name());
            (done.map_or(0.0, |done| done.seconds) + running.as_secs_f64()) / task.weight()
        };
        let next = tasks.iter_mut().min_by(|a, b| share(a).total_cmp(&share(b)));
        // Every task gets a turn, however short the time.
        let (task, running) = next.filter(|next| !left.is_zero() || share(next) == 0.0)?;
        *running += length;
        campaign.slices += 1;
        let machine = derive_seed(campaign.seed, self.settings.shard.0.into());
        // libFuzzer's seed is a positive 32-bit number.
        let seed = (derive_seed(machine, campaign.slices) >> 34) + 1;
        Some(Turn { task: *task, seed, length })
    }

    /// Adds what a slice did in the time `spent`, and saves the report.
    pub fn close_turn(&self, turn: Turn, spent: Duration, tally: Tally) -> Result<()> {
        let Turn { task, length, .. } = turn;
        let state = &mut *self.state();
        if let Some((_, running)) = state.tasks.iter_mut().find(|(each, _)| *each == task) {
            *running -= length;
        }
        tally.refusals.iter().for_each(|(reason, &count)| state.report.add_refusals(reason, count));
        tally.ops.iter().for_each(|ops| state.report.ops.get_or_insert_default().add(ops));
        let mut coverage = tally.edges;
        state.report.programs += tally.programs.programs;
        let (native, seed) =
            (state.report.results.checked.random.get_or_insert_default(), state.campaign.seed);
        native.seed = seed;
        let random = match task {
            Task::Cuda | Task::Torch => {
                state.campaign.other_targets.entry(task.name().to_owned()).or_default()
            }
            _ => native,
        };
        random.seed = seed;
        merge::add_programs(random, &tally.programs);
        if task == Task::Random {
            coverage.push((Instant::now(), random.coverage.reached as u64));
        }
        tally.workload.into_iter().for_each(|each| merge::add_workload(&mut state.report, each));
        let coverage =
            coverage.into_iter().map(|(at, count)| (self.clock(at).as_secs_f64(), count));
        let activity = state.activity(task);
        activity.corpus = tally.corpus.or(activity.corpus);
        merge::add_work(activity, spent.as_secs_f64(), tally.executions, coverage);
        self.save(state).map(drop)
    }

    pub fn set_corpus(&self, task: Task, inputs: u64) {
        self.state().activity(task).corpus = Some(inputs);
    }

    /// Gives no more slices to a task that cannot work.
    pub fn give_up(&self, task: Task, reason: &str) {
        let mut state = self.state();
        if state.tasks.extract_if(.., |(each, _)| *each == task).count() > 0 {
            state.report.problems.push(format!("{} was given up: {reason}", task.name()));
        }
    }

    /// Whether the cause is filed. If so, it gains these hits of the activity.
    pub fn hit(&self, cause: &str, activity: &str, hits: u64) -> bool {
        let State { report, aliases, .. } = &mut *self.state();
        merge::add_hits(report, cause, activity, hits)
            || aliases
                .get(cause)
                .is_some_and(|cause| merge::add_hits(report, cause, activity, hits))
    }

    /// Counts the later hits of a cause for the one that it became by shrinking.
    pub fn alias(&self, unshrunk: &str, cause: String) {
        self.state().aliases.insert(unshrunk.to_owned(), cause);
    }

    /// The last campaign's findings that this one has not yet met.
    pub fn findings_without_hits(&self) -> Vec<ReportedFinding> {
        let State { report, campaign, .. } = &*self.state();
        let is_due =
            |finding: &&ReportedFinding| Change::of(finding, campaign) == Change::NotReplayed;
        report.findings.iter().filter(is_due).cloned().collect()
    }

    /// Takes a finding of the last campaign out of the report, unless this one has met it. Its folder stays.
    pub fn retire_unless_hit(&self, cause: &str) {
        self.state().report.findings.retain(|finding| finding.cause != cause || finding.hits > 0);
    }

    /// The cause under which a finding belongs. If the report has the same fault, that entry gains the
    /// finding's forms and ops.
    pub fn absorb(&self, finding: &ReportedFinding) -> String {
        merge::absorb(&mut self.state().report, finding)
    }

    /// Files a finding unless its cause is there. `save` puts it into the given folder.
    pub fn file(
        &self,
        cause: &str,
        activity: &str,
        hits: u64,
        save: impl FnOnce(&Path) -> io::Result<ReportedFinding>,
    ) -> Result<()> {
        let state = &mut *self.state();
        if merge::add_hits(&mut state.report, cause, activity, hits) {
            return Ok(());
        }
        let mut finding =
            save(&self.settings.out).map_err(ReportError::writing(&self.settings.out))?;
        (finding.found_in, finding.known) =
            (vec![activity.to_owned()], finding.is_listed(&self.settings.known));
        finding.hits = hits;
        state.report.findings.push(finding.clone());
        self.save(state)?;
        (self.listen)(Event::Found(&finding));
        Ok(())
    }

    pub fn finish(&self) -> Result<Report> {
        let mut state = self.state();
        state.campaign.finished = !self.settings.options.interrupt.is_raised();
        self.save(&state)
    }

    fn save(&self, state: &State) -> Result<Report> {
        let mut report = state.report.clone();
        report.seconds = self.clock(Instant::now()).as_secs_f64();
        report.campaign = Some(state.campaign.clone());
        if !state.campaign.finished {
            report.add_problem(Status::Unchecked, UNFINISHED);
        } else {
            // A task that ran nothing is a problem, unless it was given up, which is reported already.
            let is_active = |name: &str| state.tasks.iter().any(|(task, _)| task.name() == name);
            let idle = state.campaign.activities.iter().filter(|activity| activity.executions == 0);
            for Activity { name, .. } in idle.filter(|activity| is_active(&activity.name)) {
                report.add_problem(Status::Unchecked, format!("{name} ran nothing in its time"));
            }
        }
        merge::judge(&mut report, &self.settings.known);
        report.save(&self.settings.out)?;
        (self.listen)(Event::Saved(&report));
        Ok(report)
    }
}

/// Resumes the campaign in the output folder if it is unfinished, and otherwise starts a fresh one. A
/// finished campaign's findings are carried over, and its report is copied to `finished/`.
fn start_from(settings: &CampaignSettings, fresh: Campaign) -> Result<(Report, Campaign)> {
    if !settings.out.join(REPORT_FILE).exists() {
        return Ok((Report::default(), fresh));
    }
    let mut report = Report::open(&settings.out)?;
    let Some(mut campaign) = report.campaign.clone() else { return Ok((Report::default(), fresh)) };
    if campaign.finished || campaign.merged {
        let folders = (1u64..).map(|number| settings.out.join(FINISHED).join(number.to_string()));
        folders
            .into_iter()
            .find(|folder| !folder.exists())
            .map(|folder| report.save(&folder))
            .transpose()?;
        let Campaign { started, commits, fault, .. } = campaign;
        let causes = report.findings.iter().map(|finding| finding.cause.clone()).collect();
        // The findings of an injected fault say nothing of a campaign without it.
        let carried = report.findings.iter().filter(|_| fault == fresh.fault);
        let findings = carried.filter_map(|finding| carry_over(finding, &settings.out)).collect();
        let earlier = Some(Earlier { started, commits, causes });
        return Ok((Report { findings, ..Report::default() }, Campaign { earlier, ..fresh }));
    }
    report.campaign = None;
    let identity = |each: &Campaign| (each.fault.clone(), each.shards.clone(), each.shard_count);
    if identity(&campaign) != identity(&fresh) {
        let reason = format!(
            "it holds an unfinished campaign with another --shard or --inject; \
            choose another --out, or remove its {REPORT_FILE}"
        );
        return Err(CampaignError::Mismatch { path: settings.out.clone(), reason });
    }
    campaign.resumed += 1;
    // The last problem of an unfinished campaign is the note that it is unfinished.
    report.problems.pop();
    Ok((report, campaign))
}

/// A finding of the last campaign in `out`, which may have been moved since, unless the user has deleted
/// its folder.
fn carry_over(finding: &ReportedFinding, out: &Path) -> Option<ReportedFinding> {
    let saved = Path::new(&finding.path);
    let path = out.join(saved.parent()?.file_name()?).join(saved.file_name()?);
    let moved = finding.moved_to(path.to_str()?.to_owned());
    path.exists().then_some(ReportedFinding { hits: 0, found_in: Vec::new(), ..moved })
}
