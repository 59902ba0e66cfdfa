//! Checks clipping that the job does by its own code: the factor must come from the whole norm.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::{JoinedStep, PerRank, largest};
use super::location::of_all;
use super::records::Parameter;
use super::results::Check;
use super::scorecard::Scorecard;
use super::words::{self, is_near};
use crate::finding::Finding;
use shardcheck_report::Kind;

const OTHER_NORM: &str = "the job clips them by hand, and not by their Euclidean norm";

/// Gradients that were multiplied by one factor after one backward.
struct Clip<'a> {
    step: &'a JoinedStep<'a>,
    members: Vec<&'a PerRank<'a, Parameter>>,
    factor: f64,
    /// The norm of the full gradients afterwards.
    norm: f64,
    share: f64,
}

/// `steps` are those with a clip by hand. Several optimizers may share one.
pub fn judge<'a>(steps: &[&'a JoinedStep<'a>], scorecard: &mut Scorecard) {
    let mut clips = Vec::new();
    for together in steps.chunk_by(|a, b| a.first.tape.last_pass == b.first.tape.last_pass) {
        let all = together.iter().flat_map(|step| &step.parameters);
        let members: Vec<_> = all.filter(|parameter| parameter.has_gradient()).collect();
        scorecard.step = together[0].number();
        match by_rank(together[0], &members) {
            Some(finding) => {
                members.iter().for_each(|_| scorecard.count(Check::Clipping, false));
                scorecard.add_finding(finding);
            }
            None => clips.extend(by_factor(together[0], &members)),
        }
    }
    for clip in &clips {
        scorecard.step = clip.step.number();
        let is_right = clip.is_right(&clips);
        if !is_right && clip.step.tapes.iter().any(|(_, tape)| tape.has_other_norm) {
            for member in &clip.members {
                scorecard.cannot_compare(Check::Clipping, member.name(), OTHER_NORM);
            }
            continue;
        }
        clip.members.iter().for_each(|_| scorecard.count(Check::Clipping, is_right));
        if !is_right {
            scorecard.add_finding(clip.finding());
        }
    }
}

fn share(step: &JoinedStep, members: &[&PerRank<Parameter>]) -> f64 {
    largest(
        members
            .iter()
            .map(|each| step.amplitude(each).max(super::clipping::rounding(each.first()) / 4.0)),
    )
    .max(1e-4)
}

/// A finding if ranks that should clip alike use different factors.
fn by_rank(step: &JoinedStep, members: &[&PerRank<Parameter>]) -> Option<Finding> {
    let share = share(step, members);
    let factors = |member: &PerRank<Parameter>| -> Vec<(u32, f64)> {
        let has_any = |local: &Parameter| local.gradient.as_ref().is_some_and(|g| g.squares > 0.0);
        member
            .0
            .iter()
            .filter(|(_, local)| has_any(local))
            .map(|(rank, l)| (*rank, l.hand_clip))
            .collect()
    };
    let differing = |factors: &[(u32, f64)]| {
        let first = *factors.first()?;
        Some((first, *factors.iter().find(|other| !is_near(other.1, first.1, share))?))
    };
    let all: Vec<_> = members.iter().flat_map(|member| factors(member)).collect();
    let firsts: BTreeMap<_, _> = all.iter().copied().collect();
    // A job may clip each tensor by itself. Then only the holders of one tensor must agree.
    let ((rank, factor), (other, theirs)) = match all.iter().all(|(rank, f)| firsts[rank] == *f) {
        true => differing(&all),
        false => members.iter().find_map(|member| differing(&factors(member))),
    }?;
    let message =
        format!("ranks clip their gradients by different factors, at step {}", step.number());
    let [factor, theirs] = [factor, theirs].map(words::number);
    let finding = Finding::new(Kind::Gradient, message)
        .note(format!(
            "they are multiplied by {factor} on rank {rank} and by {theirs} on rank {other}"
        ))
        .note("all-reduce the squares of the norm over the ranks that hold other shards or stages");
    let names = members.iter().map(|member| member.name());
    Some(
        finding
            .at(of_all(step, |tape| &tape.hand_clip))
            .about(&words::topic("factor-by-rank", names)),
    )
}

fn by_factor<'a>(
    step: &'a JoinedStep<'a>,
    members: &[&'a PerRank<'a, Parameter>],
) -> Vec<Clip<'a>> {
    let (mut clips, share): (Vec<Clip>, _) = (Vec::new(), share(step, members));
    // Ranks may round one factor differently. But if a rank has several, they are of several clips.
    let held =
        members.iter().flat_map(|member| &member.0).filter(|(_, local)| local.hand_clip != 1.0);
    let factors: BTreeSet<_> =
        held.map(|(rank, local)| (*rank, local.hand_clip.to_bits())).collect();
    let is_one =
        factors.len() == factors.iter().map(|(rank, _)| rank).collect::<BTreeSet<_>>().len();
    for &member in members {
        let Some(factor) = member.hand_clip() else { continue };
        let at =
            clips.iter().position(|clip| is_one || clip.factor == factor).unwrap_or(clips.len());
        if at == clips.len() {
            clips.push(Clip { step, members: Vec::new(), factor, norm: 0.0, share });
        }
        let squares = member.final_gradients().first().map_or(0.0, |replica| replica.squares);
        clips[at].members.push(member);
        clips[at].norm = clips[at].norm.hypot(squares.sqrt());
    }
    clips
}

impl Clip<'_> {
    /// The limit is not known. But a right clipper has computed the whole norm, and leaves the same
    /// norm at every step, which is a number that someone chose.
    fn is_right(&self, all: &[Clip]) -> bool {
        let whole = self.norm / self.factor;
        let mut computed = self.step.tapes.iter().flat_map(|(_, tape)| tape.norms.iter().flatten());
        let others = || all.iter().filter(|other| !std::ptr::eq(other.step, self.step));
        computed.any(|&value| {
            is_near(value, whole, self.share) || is_near(value.sqrt(), whole, self.share)
        }) || (others().next().is_some()
            && others().all(|other| is_near(other.norm, self.norm, self.share)))
            || words::is_round(self.norm, self.share)
    }

    fn finding(&self) -> Finding {
        let message = format!(
            "clipping does not do what it would on one device, at step {}",
            self.step.number()
        );
        let [whole, factor, left] =
            [self.norm / self.factor, self.factor, self.norm].map(words::number);
        Finding::new(Kind::Gradient, message)
            .note(format!(
                "the norm of the full gradients is {whole}, and the job never computed that number; its \
                 factor of {factor} leaves a norm of {left}"
            ))
            .note("the norm must count every shard once, and only one copy of each replicated parameter")
            .at(of_all(self.step, |tape| &tape.hand_clip))
            .about("clipping")
    }
}
