//! Checks each call that clips gradients against what it would do to the unsharded gradients.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::{JoinedStep, PerRank, largest};
use super::records::{Clip, ClipKind, LocalShard, Parameter};
use super::results::Check;
use super::scorecard::Scorecard;
use super::words;
use crate::finding::Finding;
use shardcheck_report::{Kind, SourceLine};

/// `clip_grad_norm_` adds this to the norm before it divides by it.
const NORM_OFFSET: f64 = 1e-6;

/// One parameter's gradient in one call to clip.
struct Member<'a> {
    step: &'a JoinedStep<'a>,
    parameter: &'a PerRank<'a, Parameter>,
    clips: PerRank<'a, Clip>,
}

/// One call may clip the gradients of several optimizers, so all steps are judged together. Calls
/// in `wrong_steps`, whose gradients were wrong before clipping, are skipped.
pub fn judge<'a>(
    steps: &'a [JoinedStep<'a>],
    wrong_steps: &BTreeSet<u64>,
    scorecard: &mut Scorecard,
) {
    let mut calls: BTreeMap<u32, Vec<Member>> = BTreeMap::new();
    for step in steps {
        for parameter in &step.parameters {
            let mut by_call: BTreeMap<u32, Vec<_>> = BTreeMap::new();
            for (rank, each) in &parameter.0 {
                each.clips
                    .iter()
                    .for_each(|clip| by_call.entry(clip.number).or_default().push((*rank, clip)));
            }
            for (number, clips) in by_call {
                calls.entry(number).or_default().push(Member {
                    step,
                    parameter,
                    clips: PerRank(clips),
                });
            }
        }
    }
    for members in calls.values() {
        scorecard.step = members[0].step.number();
        if members.iter().any(|member| wrong_steps.contains(&member.step.number())) {
            members.iter().for_each(|_| scorecard.skip(Check::Clipping));
            continue;
        }
        let of_step = |member: &&Member| std::ptr::eq(member.step, members[0].step);
        judge_call(
            members,
            &calls.values().flatten().filter(of_step).collect::<Vec<_>>(),
            scorecard,
        );
    }
}

/// `of_step` are the members of all of the step's calls, which may share one norm.
fn judge_call(members: &[Member], of_step: &[&Member], scorecard: &mut Scorecard) {
    let (step, clip) = (members[0].step, members[0].clips.first());
    let held =
        |rank: u32| members.iter().flat_map(|each| &each.clips.0).filter(|c| c.0 == rank).count();
    let is_complete =
        members.iter().flat_map(|each| &each.clips.0).map(|(rank, clip)| (*rank, clip.members));
    let is_complete =
        is_complete.collect::<BTreeMap<_, _>>().into_iter().all(|(rank, n)| held(rank) == n)
            && members.iter().all(|member| member.parameter.find(|l| l.no_tape.as_ref()).is_none());
    if clip.kind != ClipKind::Value && !is_complete {
        let reason = "their norm includes gradients whose layout is unknown or that no step used";
        members.iter().for_each(|member| {
            scorecard.cannot_compare(Check::Clipping, member.parameter.name(), reason)
        });
        return;
    }
    let limit = clip.limit.unwrap_or(f64::INFINITY);
    let factor = |norm: f64| (limit / (norm + NORM_OFFSET)).min(1.0);
    let norm = total_norm(members.iter());
    let share = largest(members.iter().map(|member| rounding(member.parameter.first())));
    let all_fit = |norm| members.iter().all(|member| member.fits(factor(norm), share));
    let is_right = all_fit(norm) || all_fit(total_norm(of_step.iter().copied()));
    let scale = step.first.loss_scale;
    // Clipping scaled gradients is intended only if the limit is about as large as the loss scale.
    let is_early = !clip.is_unscaled && limit < 0.01 * scale && factor(norm) < 1.0 && scale > 1.0;
    for member in members {
        if is_right && !is_early && !member.is_unchanged_until_step(share) {
            let reason = "the job changes these gradients after clipping them";
            scorecard.cannot_compare(Check::Clipping, member.parameter.name(), reason);
        } else {
            scorecard.count(Check::Clipping, is_right && !is_early);
        }
    }
    if is_early {
        let message = format!(
            "gradients are clipped at step {} while they are still multiplied by the loss scale",
            step.number()
        );
        let finding = Finding::new(Kind::Gradient, message).note(format!(
            "their norm becomes {} and not {limit}; call `scaler.unscale_(optimizer)` first",
            words::number(limit / scale)
        ));
        scorecard.add_finding(finding.at(members[0].lines()).about("clipped-while-scaled"));
    } else if !is_right {
        scorecard.add_finding(finding(members, norm, share, factor));
    }
}

/// The relative error that rounding may cause in a norm. The CPU sums a tensor's squares in float32
/// and mostly in sequence, so the error grows with the tensor's size.
pub fn rounding(parameter: &Parameter) -> f64 {
    let long_sum = 1e-9 * parameter.info.elements();
    (4.0 * parameter.info.epsilon).max(1e-4).max(long_sum.min(0.05))
}

fn total_norm<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> f64 {
    let clips = members.flat_map(|member| {
        let parts = member.clips.0.iter().map(|(_, clip)| (&clip.before.part, *clip));
        parts.collect::<BTreeMap<_, _>>().into_values()
    });
    norm_of(&clips.collect::<Vec<_>>())
}

fn norm_of(clips: &[&Clip]) -> f64 {
    let norms = clips.iter().map(|clip| clip.norm.unwrap_or(clip.before.squares.sqrt()));
    match clips.first().and_then(|clip| clip.order) {
        Some(order) => norms.map(|norm| norm.powf(order)).sum::<f64>().powf(order.recip()),
        None => largest(norms),
    }
}

fn is_multiple(piece: &LocalShard, of: &LocalShard, factor: f64, share: f64) -> bool {
    piece.sketch.distance(of.sketch * factor) <= share * factor * of.sketch.norm()
}

impl<'a> Member<'a> {
    fn lines(&self) -> impl Iterator<Item = &'a SourceLine> {
        let (rank, clip) = self.clips.0[0];
        let tapes = self.step.tapes.iter().filter(move |(other, _)| *other == rank);
        tapes.flat_map(|(_, tape)| tape.at(&clip.lines))
    }

    fn fits(&self, factor: f64, share: f64) -> bool {
        !self.clips.any(|clip| match &clip.clamped {
            Some(clamped) => !is_multiple(&clip.after, clamped, 1.0, share),
            None => !is_multiple(&clip.after, &clip.before, factor, share),
        })
    }

    /// Whether the gradient is unchanged, except by unscaling, between its last clip and the step.
    fn is_unchanged_until_step(&self, share: f64) -> bool {
        !self.parameter.any(|local| match (local.clips.last(), &local.gradient) {
            (Some(clip), Some(gradient)) => {
                let is_late = local.is_unscaled && !clip.is_unscaled;
                let factor = if is_late { self.step.first.loss_scale.recip() } else { 1.0 };
                !is_multiple(gradient, &clip.after, factor, share)
            }
            (clip, _) => clip.is_some(),
        })
    }
}

fn finding(members: &[Member], norm: f64, share: f64, factor: impl Fn(f64) -> f64) -> Finding {
    let message = format!(
        "clipping does not do what it would on one device, at step {}",
        members[0].step.number()
    );
    let mut finding = Finding::new(Kind::Gradient, message);
    let mut by_rank: BTreeMap<u32, Vec<&Clip>> = BTreeMap::new();
    for &(rank, clip) in members.iter().flat_map(|member| &member.clips.0) {
        by_rank.entry(rank).or_default().push(clip);
    }
    let applied = |clips: &[&Clip]| {
        let squares = |get: fn(&Clip) -> f64| clips.iter().map(|clip| get(clip)).sum::<f64>();
        (squares(|clip| clip.after.squares) / squares(|clip| clip.before.squares)).sqrt()
    };
    if members[0].clips.first().kind != ClipKind::Value {
        if by_rank
            .values()
            .all(|clips| words::is_near(applied(clips), factor(norm_of(clips)), share))
        {
            finding = finding.note("each rank clips by the norm of its own shards");
        }
        let each = by_rank
            .iter()
            .map(|(rank, it)| format!("{} on rank {rank}", words::number(applied(it))));
        finding = finding.note(format!(
            "the norm of the full gradients is {}, which needs a factor of {}; the job applied {}",
            words::number(norm),
            words::number(factor(norm)),
            words::list(&each.collect::<Vec<_>>())
        ));
    }
    let remedy = "take the norm over all ranks' shards and stages, and count each copy once";
    finding.note(remedy).at(members[0].lines()).about("clipping")
}
