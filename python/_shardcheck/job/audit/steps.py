"""The record of one optimizer step, taken just before it and completed just after."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from ... import torch_private
from .. import sites
from . import copies, describe, peers, precision, replay, sketch, update
from .layout import local_of, reduce_partial, region_of
from .lost_updates import Intention, intentions_of
from .models import Model
from .optimizers import Series
from .parameters import Parameter
from .tape import memory
from .wrappers import joined

if TYPE_CHECKING:
    from .auditor import Auditor

BY_HAND = "its forward is divided between ranks by the job's own collectives"
PIPELINE = "ranks send tensors to each other between forwards, as the stages of a pipeline do"
ON_A_SHARD = "each rank's forward gets only a part of the input, as under context parallelism"
# A power of two of at least this size, by which a loss is multiplied, is a loss scale.
LEAST_LOSS_SCALE = 128


class StepRecord:
    def __init__(self, auditor: Auditor, series: Series, parameters: list[Parameter]) -> None:
        self.auditor, self.tape, self.parameters = auditor, auditor.tape, parameters
        self.optimizer = update.innermost(series.optimizer)
        names = {each.model for each in parameters}
        models = [model for model in auditor.models if model.name in names]
        # An optimizer that was made before the model was sharded holds none of its parameters.
        self.is_idle = all(each.tensor.grad is None for each in parameters)
        self.models = models or auditor.models
        self.agree(series)
        if self.is_skipped:
            series.skipped = 1
            for each in parameters:
                each.skipped_gradient = each.piece(each.tensor.grad)
            for model in self.models:
                model.reached, model.batches = {}, []
            return
        self.idle = {model: self.idle_parameters(model) for model in self.models}
        by_name = {model.name: model for model in auditor.models}
        everything = [*parameters, *(each for idle in self.idle.values() for each in idle)]
        placed = {each: by_name.get(each.model or "") for each in everything}
        copies.place(placed, self.tape.recorder.neighbours, self.has_exchanges)
        self.record: dict[str, Any] = {
            "optimizer": type(series.optimizer).__name__,
            "index": series.index,
            "number": series.steps + 1,
            "skipped": series.skipped,
            "early_steps": series.early_steps,
            "models": self.replay_models(),
        }
        self.no_update: str | None = None
        self.update_doubt: str | None = None
        self.predictions: dict[Parameter, update.Prediction] = {}
        self.intentions: dict[Parameter, Intention] = {}
        self.predict()
        self.entries = {each: self.before(each) for each in parameters if not is_padding(each)}
        self.record.update(self.tape_record())

    def agree(self, series: Series) -> None:
        """Shares what all ranks must treat alike."""
        tape, recorder = self.tape, self.tape.recorder
        unreached = (each for each in self.parameters if not each.gradient.expected)
        own = {
            "failure": tape.failure,
            # Master weights are copied into the model only after a step, so the tape cannot reach
            # them in the first one.
            "skips": series.steps == 0 and any(has_any(each) for each in unreached),
            "overflowed": recorder.edits.overflowed,
            "is_divided": recorder.is_divided,
            "has_exchanges": bool(recorder.exchanges or recorder.is_divided),
            "has_stages": bool(recorder.neighbours),
        }
        ranks = peers.exchange(own)
        tape.failure = tape.failure or next(filter(None, (each["failure"] for each in ranks)), None)
        tape.is_on &= not tape.failure
        self.is_skipped = any(each["skips"] for each in ranks) and not tape.failure
        self.is_skipped |= series.steps == 0 and series.has_lead_in
        self.is_divided, self.has_exchanges, self.has_stages = (
            any(each[key] for each in ranks)
            for key in ("is_divided", "has_exchanges", "has_stages")
        )
        # A trainer with master weights drops the gradients that overflowed without a visible call.
        after_overflow = 1 + max(each["overflowed"] for each in ranks)
        if torch.float16 in tape.dtypes and after_overflow < self.auditor.passes:
            for state in (each.gradient for each in self.parameters if not each.has_had_gradient):
                state.first_pass = max(state.first_pass, after_overflow)

    def idle_parameters(self, model: Model) -> list[Parameter]:
        """The model's parameters that no optimizer holds, itself or as a master weight."""
        held = {id(each) for _, tensors in self.auditor.optimizers.tensors() for each in tensors}
        idle = [each for each in model.parameters if id(each.tensor) not in held]
        if model.is_flat:
            return []
        if model.has_flat_or_master_weights and not self.is_idle:
            idle = [each for each in idle if not is_copied_into(each.tensor)]
        for each in idle:
            each.locate()
        return idle

    def replay_models(self) -> list[dict[str, Any]]:
        """Replays each divided model on its twin. Ranks first agree, as not all may have run it."""
        facts = {}
        for model in self.models:
            model.no_twin = model.no_twin or self.why_no_twin(model)
            facts[model.name] = (model.no_twin, sorted(model.reached))
        ranks = peers.exchange(facts)
        records = []
        for model in self.models:
            absent: Any = ("not every rank has it, as in a pipeline", [])
            reasons, calls = zip(*(each.get(model.name, absent) for each in ranks))
            is_divided = model.is_split or model.has_supplied_twin or self.is_divided
            needs_twin = is_divided and not model.leaves_twin_out
            model.no_twin = model.no_twin or next(filter(None, reasons), None)
            replayed = []
            if needs_twin and not model.no_twin:
                if all(each == calls[0] for each in calls):
                    replayed = replay.run(model, bool(self.auditor.loss_passes))
                else:
                    model.no_twin = "its ranks do not call the same modules"
            for output in (each for call in replayed for each in call["outputs"]):
                label = f"the job calls `{output['module'] or model.name}` here"
                output["lines"] = self.tape.notes.indices(dict.fromkeys(output["lines"], label))
            record = self.model_record(model, needs_twin and not model.no_twin, replayed)
            record["no_twin"] = model.no_twin if needs_twin else None
            records.append({**record, "is_divided": is_divided})
            model.reached, model.batches = {}, []
        return records

    def why_no_twin(self, model: Model) -> str | None:
        if model.is_stage and len(self.auditor.models) > 1:
            return "a rank holds several stages of the pipeline, or several models"
        if self.has_stages and not model.is_stage:
            return PIPELINE
        if self.is_divided and not (model.is_split or model.is_stage):
            return ON_A_SHARD if model.has_supplied_twin else BY_HAND
        return None

    def model_record(self, model: Model, has_twin: bool, calls: list[Any]) -> dict[str, Any]:
        buffers = {
            joined(name, key): {
                "piece": sketch.piece(local_of(buffer), region_of(buffer)),
                "epsilon": precision.epsilon(buffer.dtype),
            }
            for name, module in model.modules.items()
            for key, buffer in torch_private.buffers(module).items()
            if buffer is not None and not buffer.is_meta
        }
        is_layout_known = has_twin or model.is_split or not self.is_divided
        return {
            "name": model.name,
            "has_guessed_layout": not model.has_supplied_twin
            and any(each.slices for each in model.parameters),
            "amplitude": max(model.amplitude, precision.amplitude(self.tape.dtypes)),
            "axes": model.axes(),
            "data_parallel": model.data_parallel_size() if is_layout_known else 1,
            "has_batch_statistics": model.has_batch_statistics(),
            "broken_ties": model.broken_ties(),
            "batches": [each["batch"] for each in calls] or model.batches,
            "calls": calls,
            "buffers": buffers,
            "idle": [
                {**identity(each), "has_gradient": each.tensor.requires_grad and has_any(each)}
                for each in self.idle[model]
            ],
        }

    def predict(self) -> None:
        stepped = set(map(id, update.tensors_of(self.optimizer)))
        parameters = [each for each in self.parameters if id(each.tensor) in stepped]
        try:
            for copy in update.copies_of(self.optimizer, parameters):
                self.predictions.update(copy.predict())
                self.intentions.update(intentions_of(copy))
                self.update_doubt = copy.doubt
        except Exception as error:
            self.no_update = describe(error, "a copy of the optimizer")

    def before(self, parameter: Parameter) -> dict[str, Any]:
        tensor, state, notes = parameter.tensor, parameter.gradient, self.tape.notes
        model = next((each for each in self.models if each.name == parameter.model), None)
        reason = state.why_inconclusive or (model and model.lossy_hook()) or notes.doubt
        fused_scale = getattr(self.optimizer, "grad_scale", None)
        passes, edits = self.auditor.passes - state.first_pass, self.tape.recorder.edits
        dtypes = {tensor.dtype, *self.tape.dtypes, *(model.reduction_dtypes() if model else ())}
        # Each sum over micro-batches or ranks rounds by a quarter of the epsilon, or less.
        rounding = max(precision.amplitude(dtypes), edits.sent_epsilon)
        rounding *= 0.4 * math.sqrt(passes + min(peers.world_size(), 64))
        stale = dict.fromkeys(state.stale_at.lines(), "") if state.stale_at else None
        local = None if tensor.grad is None else parameter.local(tensor.grad)
        return {
            **identity(parameter),
            "model": parameter.model,
            "doubt": reason,
            "may_be_sharded": parameter.may_be_sharded,
            "asked_factor": parameter.asked_factor,
            "discarded_passes": sum(not self.is_used(each) for each in state.discarded),
            "was_discarded_read": state.was_discarded_read or edits.differentiates_inputs,
            "is_unscaled": state.is_unscaled,
            "fused_scale": 1.0 if fused_scale is None else float(fused_scale),
            "tape": parameter.tape_gradient(rounding),
            "stale": stale and notes.indices(dict.fromkeys(stale, "the weight was copied here")),
            "skipped_gradient": parameter.skipped_gradient,
            "after_backward": state.after_backward,
            "clips": state.clips,
            "hand_clip": 1.0 if local is None else edits.clip_factor(local),
            "gradient": parameter.piece(tensor.grad),
            "settings": update.settings(update.group_of(self.optimizer, tensor)),
            "state": {
                key: parameter.piece(value)
                for key, value in update.states(self.optimizer, tensor).items()
            },
        }

    def is_used(self, number: int) -> bool:
        """Whether another optimizer has used a backward pass, or still holds its gradients."""
        holders = (each for each in self.auditor.members() if number in each.gradient.expected)
        return number in self.auditor.used_passes or next(holders, None) is not None

    def tape_record(self) -> dict[str, Any]:
        auditor, notes, edits = self.auditor, self.tape.notes, self.tape.recorder.edits
        first = min((each.gradient.first_pass for each in self.entries), default=0)
        reached = {number for each in self.entries for number in each.gradient.expected}
        is_counted = (lambda n: n >= first) if self.has_stages else reached.__contains__
        is_postponed = len(reached) == 1 and bool(self.tape.recorder.transfer_counts)
        counted = [n for n in auditor.loss_passes if n >= first and (is_postponed or is_counted(n))]
        terms = [each for each in notes.terms if each["pass"] in counted]

        def at(site: sites.Site | None, label: str) -> list[int]:
            return notes.indices(dict.fromkeys(site.lines(), label)) if site else []

        for function, lines in edits.communicating.items():
            for line, name in lines.items():
                label = f"the backward of `{function.__name__}` calls `{name}` here"
                edits.note_line(sites.Site(line, ()), 3, label)
        for site in self.tape.recorder.cuts.detached_by_plan:
            notes.add_cut(site, "`detach`")
        by_suspicion = sorted(edits.lines.items(), key=lambda each: each[1][0])
        record = {
            "failure": self.tape.failure or notes.gap,
            "losses": len(counted),
            "last_pass": auditor.passes,
            "loss_copies": self.tape.loss_copies,
            "partners": sorted(self.tape.recorder.partners),
            "summed_with": sorted(self.tape.recorder.summed_with),
            "has_draws": self.tape.recorder.has_any_draws,
            "terms": terms,
            "activations": notes.activations,
            "warnings": list(notes.warnings),
            "culprits": notes.indices(notes.culprits),
            "cuts": notes.indices(notes.cuts),
            "edits": notes.indices({line: label for line, (_, label) in by_suspicion}),
            "backward": at(auditor.backward_site, "the backward starts here"),
            "step": at(sites.here(), "the optimizer steps here"),
            "clearing": at(auditor.clearing_site, "the gradients are cleared here"),
            "hand_clip": at(edits.clip_site, "the gradients are scaled here"),
            "norms": [float(each) for each in edits.scalars] if edits.clip_site else [],
            "has_other_norm": edits.has_other_norm,
            "lines": [sites.record(*each) for each in notes.lines],
        }
        scale = auditor.loss_scale if auditor.loss_scale != 1 else self.loss_scale_of(terms)
        return {"tape": record, "loss_scale": scale}

    def loss_scale_of(self, terms: list[dict[str, Any]]) -> float:
        """The scale of a trainer that does not use `GradScaler`."""
        factors = (each["value"] for term in terms[-1:] for each in term["factors"])
        scales = [each for each in factors if each >= LEAST_LOSS_SCALE and math.log2(each) % 1 == 0]
        return max(scales, default=1.0) if torch.float16 in self.tape.dtypes else 1.0

    def finish(self) -> dict[str, Any]:
        counts = []
        for parameter, entry in self.entries.items():
            tensor = parameter.tensor
            results = {update.WEIGHT: tensor, **update.states(self.optimizer, tensor)}
            predicted = {} if self.no_update else self.predictions.get(parameter, {})
            entry["results"] = {
                key: {
                    "piece": parameter.piece(value),
                    "epsilon": precision.epsilon(value.dtype),
                    "expected": predicted.get(key),
                    "is_expected_whole": value.shape != tensor.shape,
                }
                for key, value in results.items()
            }
            if parameter in self.intentions and not self.no_update:
                entry["rounding"] = self.intentions[parameter].outcome(self.optimizer, parameter)
            # These were measured before the number of parts was known.
            for piece in pieces_before_step(entry) if parameter.fragment else ():
                piece["parts"] = parameter.parts
            count = self.optimizer.state.get(tensor, {}).get("step")
            counts += [] if count is None else [int(count)]
        has_hooks = any(getattr(self.optimizer, name) for name in torch_private.OPTIMIZER_HOOKS)
        return {
            **self.record,
            "count": max(counts, default=None),
            "no_update": self.no_update,
            "update_doubt": "the optimizer has step hooks" if has_hooks else self.update_doubt,
            "parameters": list(self.entries.values()),
        }


def pieces_before_step(entry: dict[str, Any]) -> list[dict[str, Any]]:
    clipped = [clip.get(key) for clip in entry["clips"] for key in ("before", "after", "clamped")]
    return [each for each in [entry["skipped_gradient"], entry["after_backward"], *clipped] if each]


def identity(parameter: Parameter) -> dict[str, Any]:
    return {
        "name": parameter.name,
        "scope": parameter.scope,
        "shape": parameter.shape,
        "epsilon": precision.epsilon(parameter.tensor.dtype),
        "weight": parameter.piece(parameter.tensor),
    }


def has_any(parameter: Parameter) -> bool:
    """Whether this rank has a gradient for the parameter that is not all zeros."""
    gradient = parameter.tensor.grad
    if gradient is None or parameter.fragment:
        return gradient is not None and bool(parameter.local(gradient).any())
    return bool(local_of(gradient).any())


def is_padding(parameter: Parameter) -> bool:
    if parameter.fragment is None or parameter.fragment.model is not None:
        return False
    expected = parameter.gradient.expected.values()
    return not has_any(parameter) and not any(any(total) for total, _ in expected)


def is_copied_into(tensor: torch.Tensor) -> bool:
    """Whether the job has copied other weights into this one since the last step."""
    storage = memory.known_storage(memory.inner_tensors(tensor)[0])
    return bool(storage and storage.version and storage.version.moves > 0)


def clip_record(
    parameter: Parameter, number: int, limit: float, order: float | None
) -> dict[str, Any]:
    """The record of a gradient before clipping. `order` is None for clipping by value."""
    gradient = parameter.tensor.grad
    record: dict[str, Any] = {
        "number": number,
        "kind": "value" if order is None else "max" if order == math.inf else "norm",
        "limit": limit,
        "order": order,
        "before": parameter.piece(gradient),
        "is_unscaled": parameter.gradient.is_unscaled,
    }
    if order is None:
        clamped = parameter.local(gradient).clamp(-limit, limit)
        record["clamped"] = sketch.piece(clamped, parameter.region(reduce_partial(gradient)))
    elif order != 2:
        local = parameter.local(gradient)
        share = torch.linalg.vector_norm(local.double(), order) if local.numel() else 0.0
        record["norm"] = float(share)
    return record
