"""Recovery: distilling the original model into the edited one, without adding parameters."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from headshear.calibration.needs import backward_work, hessian_needs, shapes_of
from headshear.calibration.options import Calibration
from headshear.compress.recovery.optimizer import KroneckerDescent, state_bytes
from headshear.compress.recovery.teacher import Teacher, divergence_and_gradient
from headshear.compress.recovery.training import Projection, Student, projections, training
from headshear.execution.attention_calls import recording_attention
from headshear.execution.logits import OutputLayer, mean_divergence, require_finite
from headshear.execution.precision import cast, pick_dtype
from headshear.execution.walker import final_hidden
from headshear.execution.workload import Needs, Workload
from headshear.models import Plan, installed, model_digest
from headshear.models.anatomy import Model, attention_layers
from headshear.system import Compute, Count, InputError, Options, Step, Work, begin_step, log, shown_by, track, warn
from headshear.system.devices import dtype_name
from headshear.system.disk_cache.entries import cache_path, read_entry, remove_entry, write_entry
from headshear.system.disk_cache.mapped import stored_weights
from headshear.system.processes import count, gathered, own, summed

# Held-out checks in one run. Each also saves the state that a killed run resumes from.
_CHECKS = 4
# An attention layer's own error gives a far less noisy gradient than the divergence does, and so counts for more.
_ATTENTION_WEIGHT = 10.0
# The gradient of a mean over a sequence's tokens would underflow in float16.
_FLOAT16_SCALE = 256


class Recover(Options):
    """Train for `steps` steps of `batch` sequences each. The best step on held-out calibration text is kept.

    `method` "weights" trains the matrices that the edits made; "lora" trains adapters of `rank` on every projection
    and merges them; "auto" takes the first where edits removed parameters.
    """

    steps: Annotated[Count, Field(le=1_000_000)] = 64
    batch: Annotated[Count, Field(le=65_536)] = 1
    method: Literal["auto", "weights", "lora"] = "auto"
    rank: Annotated[Count, Field(le=4096)] = 16
    # The first step, as a share of the one that is best for its own sequences. It falls linearly to 0.
    step_size: Annotated[float, Field(gt=0, le=2)] = 0.8

    def needs(self, load: Workload, calibration: Calibration, parts: Sequence[str], removed: int) -> Needs:
        """Float32 copies of the trained weights, their gradients, the optimiser, and one sequence's activations."""
        needs = hessian_needs(load, calibration, shapes_of(load, ["o"]), widened=True)
        size, length, sides = sum(load.parts[part] for part in parts), needs.length, list[int]()
        trained = kept = max(0, size - removed)
        # Those of the matrices that the edits make, if every part keeps the same share.
        for rows, columns in shapes_of(load, parts):
            rank = int(rows + columns - math.sqrt((rows + columns) ** 2 - 4 * kept / size * rows * columns)) // 2
            sides += (
                [rows, kept * columns // size] * 3 if columns == load.neurons else [rows, rank, rank, columns - rank]
            )
        if self.method == "lora" or not kept:
            sides = [side for module in projections(load.model).values() for side in module.weight.shape]
            trained = self.rank * sum(sides)
        inputs = 8 * load.size.hidden * length * len(load.layers)
        passing = inputs + max(2 * load.saved(length, length), 5 * load.logits(length))
        held = kept * load.model.dtype.itemsize + load.whole_cast() + 8 * trained + sum(map(state_bytes, sides))
        step = backward_work(load, 2 * self.batch, length, True) + Work(singles=8 * trained * load.size.hidden)
        memory = needs.memory | {"recovery": held + max(passing, 4 * trained)}
        work = step * self.steps + load.forward(needs.sequences, length) * 2
        return replace(needs, memory=memory, work={Step.RECOVERING: work}, waiting=0, cached=0, widest=0)


def _held_out_divergence(model: Model, teacher: Teacher, compute: Compute) -> float:
    with shown_by(None):
        return mean_divergence(model, teacher.held_out, compute)


class _Run:
    """The state of one training run, all of which is saved at each check."""

    def __init__(self, student: Student, path: Path, start: float) -> None:
        self.matrices, self.path = student.matrices, path
        self.optimizer = KroneckerDescent(self.matrices)
        # The held-out divergence at each check, as (step, value).
        self.checks = [(0, start)]
        self.best: dict[str, Tensor] = {}

    def check(self, step: int, divergence: float) -> None:
        if divergence < min(value for _, value in self.checks):
            self.best = {name: matrix.detach().to("cpu", copy=True) for name, matrix in self.matrices.items()}
        self.checks.append((step, divergence))
        saved = {
            "checks": torch.tensor(self.checks, dtype=torch.float64),
            "reach": torch.tensor(self.optimizer.reach, dtype=torch.float64),
        }
        for name, matrix in self.matrices.items():
            state = self.optimizer.state[name] | {"now": matrix} | ({"best": self.best[name]} if self.best else {})
            saved |= {f"{name}/{kind}": torch.as_tensor(values) for kind, values in state.items()}
        write_entry(self.path, saved)

    def resume(self) -> int:
        """The number of steps that an earlier run has already taken."""
        if (saved := read_entry(self.path)) is None:
            return 0
        self.checks = [(int(step), value) for step, value in saved.pop("checks").tolist()]
        self.optimizer.reach = saved.pop("reach").item()
        for key, values in saved.items():
            name, kind = key.split("/")
            matrix = self.matrices[name]
            if kind == "now":
                matrix.data.copy_(values)
            elif kind == "best":
                self.best[name] = values.clone()
            else:
                self.optimizer.state[name][kind] = values.to(matrix.device, copy=True)
        log.info("Resuming recovery after step %d.", self.checks[-1][0])
        return self.checks[-1][0]


def _train(model: Model, teacher: Teacher, options: Recover, compute: Compute, run: _Run, matched: list[int]) -> None:
    """`matched` lists the layers whose attention is also compared with the original's."""
    order = torch.randperm(len(teacher.training.windows), generator=torch.Generator().manual_seed(compute.seed))
    checks = {options.steps * part // _CHECKS for part in range(1, _CHECKS + 1)}
    head = OutputLayer.of(model)
    scale = _FLOAT16_SCALE if head.dtype == torch.float16 else 1

    def loss_on(sequence: int) -> float:
        with recording_attention(model) as calls:
            hidden = final_hidden(model, teacher.training.windows[sequence, None].to(model.device))[0, :-1]
        loss, gradient = divergence_and_gradient(head, hidden.detach(), teacher.training, sequence)
        require_finite(gradient, "The recovery gradient", head.dtype)
        if torch.is_grad_enabled():
            ((hidden * gradient.to(hidden.device)).sum() * (scale / options.batch)).backward()
        for index in matched:
            error = _ATTENTION_WEIGHT * teacher.attention_error(index, calls[index])
            loss += error.item()
            if torch.is_grad_enabled():
                (error * (scale / options.batch)).backward()
        return loss

    def mean_loss(sequences: list[int]) -> float:
        """The sequences' loss. Where gradients are enabled, they are left in the matrices."""
        losses = gathered([loss_on(sequence) for sequence in own(sequences)])
        if torch.is_grad_enabled():
            for matrix in run.matrices.values():
                matrix.grad = summed(torch.zeros_like(matrix) if matrix.grad is None else matrix.grad.div_(scale))
        return sum(losses) / len(losses)

    if options.batch < count():
        log.info("Some processes are idle in recovery steps. Set recover.batch to %d to use them all.", count())
    for step in track(range(run.resume(), options.steps), "Recovering"):
        measure = partial(mean_loss, order[(step * options.batch + torch.arange(options.batch)) % len(order)].tolist())
        run.optimizer.step(step + 1, options.step_size * (1 - step / options.steps), measure(), measure)
        if step + 1 in checks:
            run.check(step + 1, _held_out_divergence(model, teacher, compute))


def _what_to_train(model: Model, teacher: Teacher, options: Recover) -> tuple[list[Projection], int | None]:
    """The projections to train, and the LoRA rank if they are not trained directly."""
    untouched = {id(parameter) for parameter in teacher.parameters}
    made = [name for name, module in projections(model).items() if id(module.weight) not in untouched]
    smaller = sum(map(torch.numel, model.parameters())) < sum(map(torch.numel, teacher.parameters))
    if options.method == "weights" and not made:
        raise InputError("the edits made no weights to train. Use lora.", "recover.method")
    if options.method == "weights" or (options.method == "auto" and smaller):
        return made, None
    return list(projections(model)), options.rank


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def recovery_plan(model: Model, teacher: Teacher, options: Recover, compute: Compute) -> Plan:
    """New weights for the edited `model`, or none if no step beat it on held-out text."""
    begin_step(Step.RECOVERING)
    dtype = pick_dtype(model, compute)
    compute = compute.model_copy(update={"dtype": dtype_name(dtype)})
    before = _held_out_divergence(model, teacher, compute)
    path = cache_path("recovery", teacher.key | {"student": model_digest(model), "options": options.model_dump()})
    trained, rank = _what_to_train(model, teacher, options)
    with cast(teacher.modules, dtype, torch.float32), training(model, trained, rank, dtype, compute.seed) as student:
        run = _Run(student, path, before)
        # Adapters cannot undo a change of RoPE within its own layer, and trying to does harm.
        layers = [] if rank else attention_layers(model)
        # Nor can a layer that reads another's keys be run again on its own.
        matched = [layer.index for layer in layers if layer.heads.makes_keys and _is_trained(layer.attention)]
        _train(model, teacher, options, compute, run, matched)
        for name, values in run.best.items():
            student.matrices[name].data.copy_(values)
        changes, checks = student.changes() if run.best else {}, run.checks
    del student, run

    plan, modules = Plan(), projections(model)
    for (index, name), change in changes.items():
        weight = modules[index, name].weight.detach().cpu() + change
        plan.add(index, {}, stored_weights(model, {f"{name}.weight": weight}))
    # Judged again as it will be saved: merged, and rounded to the checkpoint's dtype.
    with installed(model, plan):
        after = _held_out_divergence(model, teacher, compute)
    best_step = min(checks, key=lambda check: check[1])[0]
    if after >= before:
        warn("Recovery did not bring the model closer to the original on held-out text, so it changed nothing.")
        plan, after, best_step = Plan(), before, 0
    plan.findings = {
        "method": "weights" if rank is None else "lora",
        "best_step": best_step,
        "held_out_kl_before": before,
        "held_out_kl_after": after,
        "checks": checks,
    }
    remove_entry(path)
    return plan
