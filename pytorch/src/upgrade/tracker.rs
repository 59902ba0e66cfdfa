//! Decides what counts as a change between the versions, and collects the changes, one for each fault.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use shardcheck_report::catalogue::{self, Entry};
use shardcheck_report::{Kind, ReportedFinding, Root};
use shardcheck_verify::finding::Finding;

use super::UpgradeSettings;
use super::installation::Installation;
use super::results::{Change, Covered, Report, Transition, Upgrade};
use crate::ops::Event;
use crate::target::issue::{title, with_last_good};

/// How one version behaved on an input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behavior {
    Right,
    Refused,
    Wrong(Kind),
}

impl Transition {
    /// Classifies a pair of behaviors. `None` if there is nothing to report, as when one error only
    /// replaces another.
    pub fn of([old, new]: [Option<Behavior>; 2]) -> Option<Self> {
        use Behavior::{Refused, Right, Wrong};
        match (old?, new?) {
            (Right, Refused) => Some(Self::NewlyRefused),
            (Refused, Wrong(Kind::Crash)) | (Wrong(Kind::Crash), Refused) => None,
            (Right | Refused, Wrong(_)) => Some(Self::NewlyWrong),
            (Wrong(was), Wrong(is)) if was.is_loud() && !is.is_loud() => Some(Self::NewlyWrong),
            (Wrong(_), Wrong(_)) => Some(Self::StillWrong),
            (Wrong(_), _) => Some(Self::Fixed),
            _ => None,
        }
    }
}

/// A difference between the versions, with the finding behind it. For a fix, that is the old version's
/// finding.
pub struct Difference<'a> {
    pub transition: Transition,
    pub behaviors: [Option<Behavior>; 2],
    pub finding: &'a Finding,
    pub entry: Option<&'static Entry>,
    pub op: Option<&'a str>,
}

pub struct ChangeTracker<'a> {
    pub settings: &'a UpgradeSettings,
    versions: &'a [Installation; 2],
    job: &'a [Root],
    listen: &'a (dyn Fn(Event<'_>) + Sync),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    changes: Vec<Tracked>,
    /// The differences that have been run in fresh processes already, with any outcome.
    examined: BTreeSet<(Transition, String)>,
    /// The root causes that were wrong on both versions.
    unfixed: BTreeSet<Root>,
}

struct Tracked {
    transition: Transition,
    change: Change,
    root: Option<Root>,
    filed: Option<ReportedFinding>,
}

impl<'a> ChangeTracker<'a> {
    pub fn new(
        settings: &'a UpgradeSettings,
        versions: &'a [Installation; 2],
        job: &'a [Root],
        listen: &'a (dyn Fn(Event<'_>) + Sync),
    ) -> Self {
        Self { settings, versions, job, listen, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether this difference has not been seen before, and so is worth confirming in fresh processes.
    pub fn is_first(&self, transition: Transition, name: String) -> bool {
        self.state().examined.insert((transition, name))
    }

    pub fn note_unfixed(&self, root: Root) {
        self.state().unfixed.insert(root);
    }

    /// Records a difference, or adds its op to an earlier one of the same fault. A regression comes
    /// with its finding, `filed`.
    pub fn add(
        &self,
        Difference { transition, behaviors, finding, entry, op }: Difference<'_>,
        filed: Option<ReportedFinding>,
    ) {
        let release =
            &self.versions[usize::from(transition != Transition::Fixed)].interpreter.release;
        let known = entry.or_else(|| {
            catalogue::of(finding, release).filter(|_| transition != Transition::NewlyRefused)
        });
        let (catalogued, root) = (known.map(|entry| entry.name.to_owned()), finding.root.clone());
        let changes = &mut self.state().changes;
        let is_same = |tracked: &&mut Tracked| match (&tracked.filed, &filed) {
            _ if tracked.transition != transition => false,
            _ if catalogued.is_some() && tracked.change.catalogued == catalogued => true,
            (Some(earlier), Some(filed)) => earlier.is_like(filed),
            _ => {
                let roots = tracked.root.as_ref().zip(root.as_ref());
                let is_covered = roots.is_some_and(|(earlier, root)| earlier.covers(root));
                entry.is_none() && (tracked.change.name == finding.cause || is_covered)
            }
        };
        if let Some(Tracked { change, .. }) = changes.iter_mut().find(is_same) {
            return change.ops.extend(
                op.filter(|&op| change.ops.iter().all(|listed| listed != op)).map(str::to_owned),
            );
        }
        let filed = filed.map(|filed| self.file(filed, behaviors[0]));
        let is_met = |run: &Root| match known {
            Some(entry) => entry.is_met_by(run),
            None => finding
                .blamed
                .iter()
                .map(|blamed| blamed.op_root())
                .chain(root.clone())
                .any(|root| root.covers(run)),
        };
        let name = filed
            .as_ref()
            .map(|filed| &filed.cause)
            .or(catalogued.as_ref())
            .unwrap_or(&finding.cause);
        let change = Change {
            name: name.clone(),
            title: match (transition, known) {
                (Transition::NewlyRefused, _) => finding.notes.first().cloned().unwrap_or_default(),
                (_, Some(entry)) => entry.title.clone(),
                (_, None) => title(finding, release),
            },
            upstream: known.and_then(|entry| entry.upstream),
            catalogued,
            is_otherwise_refused: transition != Transition::NewlyRefused
                && behaviors.contains(&Some(Behavior::Refused)),
            touches_job: self.job.iter().any(is_met),
            ops: op.map(str::to_owned).into_iter().collect(),
        };
        changes.push(Tracked { transition, change, root, filed });
    }

    fn file(&self, mut filed: ReportedFinding, before: Option<Behavior>) -> ReportedFinding {
        if let (Some(repro), Some(Behavior::Right)) =
            (filed.case.as_mut().and_then(|case| case.repro.as_mut()), before)
        {
            repro.issue = with_last_good(&repro.issue, &self.versions[0].interpreter.release);
        }
        filed.known = filed.is_listed(&self.settings.known);
        // The finding is saved again at the end, and an error is reported then.
        _ = filed.save();
        (self.listen)(Event::Found(&filed));
        filed
    }

    pub fn close(&self, report: &mut Report, covered: Covered) {
        let State { mut changes, mut unfixed, .. } = std::mem::take(&mut *self.state());
        let [old, new] =
            self.versions.each_ref().map(|version| version.interpreter.version.clone());
        report.target = Some(new.clone());
        report.programs = covered.faults + covered.cases + covered.programs;
        let mut upgrade = Upgrade { old, new, covered, ..Upgrade::default() };
        let stays = |tracked: &&Tracked| {
            matches!(tracked.transition, Transition::StillWrong | Transition::NewlyWrong)
        };
        unfixed.extend(changes.iter().filter(stays).filter_map(|tracked| tracked.root.clone()));
        changes.sort_by_key(|tracked| {
            (
                !tracked.change.touches_job,
                tracked.change.is_otherwise_refused,
                tracked.change.name.clone(),
            )
        });
        for Tracked { transition, change, root, filed } in changes {
            if let Some(mut filed) = filed {
                filed.case.iter_mut().for_each(|case| case.ops.clone_from(&change.ops));
                report.save_finding(filed);
            }
            match transition {
                Transition::NewlyWrong => upgrade.newly_wrong.push(change),
                Transition::NewlyRefused => upgrade.newly_refused.push(change),
                // A fault that other inputs still show is not fixed.
                Transition::Fixed if root.is_some_and(|root| unfixed.contains(&root)) => {}
                Transition::Fixed => upgrade.fixed.push(change),
                Transition::StillWrong => upgrade.still_wrong.push(change),
            }
        }
        report.upgrade = upgrade;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_turns_silent_is_a_regression_and_one_that_changes_is_none() {
        use Behavior::{Refused, Right, Wrong};
        let (crash, value) = (Wrong(Kind::Crash), Wrong(Kind::Value));
        for (old, new, transition) in [
            (Right, Right, None),
            (Refused, Right, None),
            (Refused, crash, None),
            (Right, crash, Some(Transition::NewlyWrong)),
            (Refused, value, Some(Transition::NewlyWrong)),
            (crash, value, Some(Transition::NewlyWrong)),
            (Right, Refused, Some(Transition::NewlyRefused)),
            (value, Refused, Some(Transition::Fixed)),
            (value, crash, Some(Transition::StillWrong)),
        ] {
            assert_eq!(Transition::of([Some(old), Some(new)]), transition, "{old:?} to {new:?}");
        }
        assert_eq!(Transition::of([None, Some(value)]), None);
    }
}
