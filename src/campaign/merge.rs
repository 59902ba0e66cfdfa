//! Adds up the work of slices, and of machines.

use std::path::{Path, PathBuf};
use std::{fs, io};

use shardcheck_report::base::files::replace;
use shardcheck_report::{Known, ReportError, ReportedFinding, Status, Workload};
use shardcheck_verify::results::Random;

use super::index::Change;
use super::target::{CORPUS, EXPORTS, FuzzTarget};
use super::{Activity, Campaign, CampaignError, Report, Result, groups};

const MOST_NAMED: usize = 16;

/// Joins the folders of a campaign's shards in `out`: their reports, findings and corpora. A shard
/// that is missing, or has no report, leaves the result unchecked.
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report> {
    let (mut merged, mut whole) =
        (Report::default(), Campaign { finished: true, merged: true, ..Campaign::default() });
    let (mut reports, mut unreadable) = (Vec::new(), Vec::new());
    for folder in folders {
        let mismatch =
            |reason: &str| CampaignError::Mismatch { path: folder.clone(), reason: reason.into() };
        let mut report = match Report::open(folder) {
            Ok(report) => report,
            Err(error) => {
                unreadable.push(error);
                continue;
            }
        };
        let part = report.campaign.take().ok_or_else(|| mismatch("it holds no campaign"))?;
        if part.shards.iter().any(|shard| whole.shards.contains(shard)) {
            return Err(mismatch("another folder holds the same shard"));
        }
        if !reports.is_empty()
            && (part.shard_count, &part.fault) != (whole.shard_count, &whole.fault)
        {
            return Err(mismatch("it is a shard of another campaign"));
        }
        add_campaign(&mut whole, part);
        reports.push((folder, report));
    }
    if reports.is_empty() && !unreadable.is_empty() {
        return Err(unreadable.remove(0).into());
    }
    merged.problems.extend(unreadable.iter().map(ToString::to_string));
    let mut findings: Vec<_> = reports
        .iter()
        .flat_map(|(folder, report)| report.findings.iter().map(move |each| (folder, each)))
        .collect();
    // Sort by size, since the first finding of each cause is the one that is kept.
    findings.sort_by_key(|(_, finding)| finding.case.as_ref().map(|case| case.statements));
    for (folder, finding) in findings {
        let cause = absorb(&mut merged, finding);
        if merged.findings.iter().all(|kept| kept.cause != cause) {
            merged.findings.push(finding.copy_to(folder, out).map_err(ReportError::writing(out))?);
        } else {
            let mut hits = finding.hits;
            for origin in &finding.found_in {
                add_hits(&mut merged, &cause, origin, std::mem::take(&mut hits));
            }
        }
    }
    for (folder, report) in reports {
        merged.programs += report.programs;
        report.refusals.iter().for_each(|(reason, &count)| merged.add_refusals(reason, count));
        report.ops.iter().for_each(|ops| merged.ops.get_or_insert_default().add(ops));
        merged.seconds = merged.seconds.max(report.seconds);
        merged
            .problems
            .extend(report.problems.iter().map(|each| format!("{}: {each}", folder.display())));
        report.results.checked.random.iter().for_each(|each| {
            add_programs(merged.results.checked.random.get_or_insert_default(), each)
        });
        report
            .results
            .checked
            .workloads
            .into_iter()
            .for_each(|workload| add_workload(&mut merged, workload));
        for kept in [CORPUS, EXPORTS] {
            copy_missing(&folder.join(kept), &out.join(kept)).map_err(ReportError::writing(out))?;
        }
    }
    for activity in &mut whole.activities {
        let target = FuzzTarget::ALL.into_iter().find(|target| target.name() == activity.name);
        activity.corpus = target.map(|target| target.inputs(out).len() as u64);
    }
    whole.shards.sort_unstable();
    merged.results.checked.random.iter_mut().for_each(|random| random.seed = whole.seed);
    let missing = (1..=whole.shard_count).filter(|shard| !whole.shards.contains(shard));
    let named: Vec<_> =
        missing.take(MOST_NAMED).map(|shard| format!("{shard}/{}", whole.shard_count)).collect();
    if !named.is_empty() {
        let (count, all) =
            ((whole.shard_count as usize).saturating_sub(whole.shards.len()), whole.shard_count);
        merged
            .problems
            .push(format!("{count} of {all} shards gave no report: {}", named.join(", ")));
    }
    merged.campaign = Some(whole);
    judge(&mut merged, known);
    merged.save(out)?;
    Ok(merged)
}

fn add_campaign(whole: &mut Campaign, part: Campaign) {
    (whole.seed, whole.fault, whole.shard_count) = (part.seed, part.fault, part.shard_count);
    whole.budget_seconds = whole.budget_seconds.max(part.budget_seconds);
    whole.finished &= part.finished;
    whole.resumed += part.resumed;
    whole.slices += part.slices;
    whole.shards.extend(part.shards);
    whole.started = whole.started.take().into_iter().chain(part.started).min();
    add_commits(whole, part.commits);
    if let Some(earlier) = part.earlier {
        // Shards that started from different reports know different earlier findings, so keep them all.
        let kept = whole.earlier.get_or_insert_with(|| earlier.clone());
        let more: Vec<_> =
            earlier.causes.into_iter().filter(|cause| !kept.causes.contains(cause)).collect();
        kept.causes.extend(more);
    }
    for (name, programs) in part.other_targets {
        add_programs(whole.other_targets.entry(name).or_default(), &programs);
    }
    for Activity { name, seconds, executions, coverage, .. } in part.activities {
        add_work(activity(whole, &name), seconds, executions, coverage);
    }
}

pub(super) fn add_commits(campaign: &mut Campaign, commits: impl IntoIterator<Item = String>) {
    for commit in commits {
        if !campaign.commits.contains(&commit) {
            campaign.commits.push(commit);
        }
    }
}

/// Files are named by their contents, so one that is there already is the same.
fn copy_missing(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        let copy = |entry: fs::DirEntry| copy_missing(&entry.path(), &to.join(entry.file_name()));
        fs::read_dir(from)?.try_for_each(|entry| copy(entry?))
    } else if from.is_file() && !to.exists() {
        replace(to, &fs::read(from)?)
    } else {
        Ok(())
    }
}

pub(super) fn activity<'a>(campaign: &'a mut Campaign, name: &str) -> &'a mut Activity {
    let activities = &mut campaign.activities;
    match activities.iter().position(|activity| activity.name == name) {
        Some(at) => &mut activities[at],
        None => activities.push_mut(Activity { name: name.to_owned(), ..Activity::default() }),
    }
}

/// Adds work to an activity. Its coverage at each time is the most that any process had reached by
/// then.
pub(super) fn add_work(
    activity: &mut Activity,
    seconds: f64,
    executions: u64,
    coverage: impl IntoIterator<Item = (f64, u64)>,
) {
    activity.seconds += seconds;
    activity.executions += executions;
    activity.coverage.extend(coverage);
    activity.coverage.sort_by(|a, b| a.0.total_cmp(&b.0));
    activity.coverage.iter_mut().fold(0, |most, (_, reached)| {
        *reached = most.max(*reached);
        *reached
    });
}

pub(super) fn add_programs(total: &mut Random, more: &Random) {
    total.programs += more.programs;
    total.failed += more.failed;
    total.invalid += more.invalid;
    total.unconfirmed += more.unconfirmed;
    total.ill_shaped_statements += more.ill_shaped_statements;
    total.steady_loops += more.steady_loops;
    if more.coverage.reachable > 0 {
        total.coverage.merge(&more.coverage);
    }
}

/// Keeps one run of each workload: that with the worst verdict, and of those the longest.
pub(super) fn add_workload(report: &mut Report, workload: Workload) {
    let weight = |each: &Workload| (each.verdict, each.measured.steps);
    match report.results.checked.workloads.iter_mut().find(|kept| kept.name == workload.name) {
        Some(kept) if weight(kept) < weight(&workload) => *kept = workload,
        Some(_) => {}
        None => report.results.checked.workloads.push(workload),
    }
}

/// The cause under which a finding belongs. If the report has the same fault, that entry gains the
/// finding's forms and ops.
pub(super) fn absorb(report: &mut Report, finding: &ReportedFinding) -> String {
    let Some(kept) = report.findings.iter_mut().find(|kept| kept.is_like(finding)) else {
        return finding.cause.clone();
    };
    kept.add_forms(finding.names());
    let more: Vec<_> =
        finding.ops().iter().filter(|op| !kept.ops().contains(op)).cloned().collect();
    kept.case.iter_mut().for_each(|case| case.ops.extend_from_slice(&more));
    kept.cause.clone()
}

/// Whether the report has a finding with this cause. If so, it gains the hits, and the activity `origin` is
/// added to those that found it.
pub(super) fn add_hits(report: &mut Report, cause: &str, origin: &str, hits: u64) -> bool {
    let Some(kept) = report.findings.iter_mut().find(|kept| kept.cause == cause) else {
        return false;
    };
    kept.hits += hits;
    if kept.found_in.iter().all(|each| each != origin) {
        kept.found_in.push(origin.to_owned());
    }
    true
}

/// Groups the findings, puts the groups with new ones first, and lists the last campaign's that are gone.
fn arrange(report: &mut Report) {
    let (findings, Some(campaign)) = (&mut report.findings, &mut report.results.campaign) else {
        return;
    };
    let mut groups = groups::groups(findings);
    groups.sort_by_cached_key(|causes| {
        let members = findings.iter().filter(|finding| causes.contains(&finding.cause));
        members.map(|finding| (finding.known, Change::of(finding, campaign))).min()
    });
    findings.sort_by_cached_key(|finding| {
        groups.iter().flatten().position(|cause| *cause == finding.cause)
    });
    let is_gone = |cause: &&String| {
        findings.iter().flat_map(|finding| finding.names()).all(|name| name != *cause)
    };
    let earlier = campaign.earlier.iter().flat_map(|earlier| &earlier.causes);
    campaign.not_seen_again = earlier.filter(is_gone).cloned().collect();
    campaign.groups = groups;
}

/// Sets the verdict by the causes that are known now, and arranges the findings for the index.
pub(super) fn judge(report: &mut Report, known: &Known) {
    report.findings.iter_mut().for_each(|finding| finding.known = finding.is_listed(known));
    arrange(report);
    report.verdict = match (report.new_findings().count(), report.problems.len()) {
        (0, 0) => Status::Pass,
        (0, _) => Status::Unchecked,
        _ => Status::Fail,
    };
}
