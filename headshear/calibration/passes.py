"""One pass over the calibration sequences, which shows some modules' inputs and the gradients at their outputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headshear.calibration.embeddings import EmbeddingHessians
from headshear.calibration.hessians import capped
from headshear.execution.logits import OutputLayer, sample_rows
from headshear.execution.precision import at_the_output, batches, cast, computing, pick_dtype
from headshear.execution.walker import LayerWalker, Listener, States, embed, final_hidden, listening
from headshear.models.anatomy import Layer, Model, layers_of, shares_keys
from headshear.system import Compute, Step, begin_step, track
from headshear.system.disk_cache.mapped import is_large, release, spilled
from headshear.system.processes import gathered, own

# For one batch: each module's input, and the gradient at its output if gradients were asked for.
Seen = tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]
# The indices of some layers, and what their modules see of each of this process's batches.
Stage = tuple[list[int], Iterator[Seen]]


def _unlike_labels(probabilities: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Two labels [rows, 2], drawn on condition that they differ, and the chance [rows] of that."""
    doubts = probabilities * (1 - probabilities)
    first = sample_rows(doubts, uniform[:, :1])
    second = sample_rows(probabilities.scatter(1, first, 0), uniform[:, 1:])
    return torch.cat([first, second], 1), doubts.sum(-1)


@torch.no_grad()
def sampled_gradient(
    head: OutputLayer,
    hidden: Tensor,
    uniform: Tensor,
    embeddings: EmbeddingHessians | None = None,
    emphasis: Tensor | None = None,
) -> Tensor:
    """A random gradient at the final states [tokens, hidden] whose Hessian is the Fisher information.

    That is the curvature of the KL divergence from the original, and the covariance of the output embeddings under
    the model's own predictions. The difference of two drawn labels has it, and needs no second product with the head.
    `emphasis` [tokens] scales it, for conversations. Those are so predictable that most pairs would be alike and
    tell nothing, so there only unlike ones are drawn.
    """
    gradient, all_labels, all_weights = torch.empty_like(hidden), [], []
    for rows in head.chunks(len(hidden)):
        logits = head.logits(hidden[rows])
        if emphasis is None:
            labels, weights = sample_rows(logits.softmax(-1), uniform[rows]), logits.new_ones(len(logits))
        else:
            labels, chances = _unlike_labels(logits.softmax(-1), uniform[rows])
            weights = chances * emphasis[rows].to(chances) ** 2
        all_labels.append(labels)
        all_weights.append(weights)
        drawn = head.weight[labels].float()
        if head.softcap is not None:
            drawn *= 1 - (logits.gather(1, labels)[..., None] / head.softcap) ** 2
        gradient[rows] = (drawn[:, 0] - drawn[:, 1]) / 2**0.5 * weights[:, None].sqrt()
    if embeddings is not None:
        embeddings.add_output(hidden, torch.cat(all_labels), torch.cat(all_weights))
    return gradient


@contextmanager
def _watching(modules: Iterable[nn.Module]) -> Iterator[Seen]:
    """The modules' inputs and outputs, once they have run."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def keeper(module: nn.Module) -> Listener:
        def keep(given: Tensor, returned: Tensor) -> None:
            inputs[module], outputs[module] = given.detach(), returned

        return keep

    with listening((module, keeper(module)) for module in modules):
        yield inputs, outputs


class CalibrationPass:
    """`watched` holds (layer index, module) pairs. Read each stage to its end before asking for the next."""

    # Whether even a small model is walked a layer at a time, which long sequences need for their memory.
    by_layer = False

    def __init__(
        self,
        model: Model,
        watched: Iterable[tuple[int, nn.Module]],
        sequences: Tensor,
        compute: Compute,
        gradients: bool,
        embeddings: EmbeddingHessians | None = None,
        emphasis: Tensor | None = None,
        caps: bool = False,
    ) -> None:
        self.model, self.gradients, self.embeddings, self.caps = model, gradients, embeddings, caps
        self.watched: dict[int, set[nn.Module]] = {}
        for index, module in watched:
            self.watched.setdefault(index, set()).add(module)
        self.dtype, self.length = pick_dtype(model, compute), sequences.shape[1]
        noise = torch.rand(*sequences.shape, 2, generator=torch.Generator().manual_seed(compute.seed + 1))
        self.batches, self.noise = (own(batches(values, model, compute)) for values in (sequences, noise))
        self.emphasis = None if emphasis is None else own(batches(emphasis, model, compute))

    def stages(self) -> Iterator[Stage]:
        """A small model shows all layers at once, and holds no states. A large one shows a layer at a time."""
        begin_step(Step.CALIBRATING)
        if not (self.by_layer or (any(gathered([is_large(self.model)])) and not shares_keys(self.model))):
            yield list(self.watched), map(self._whole_model, track(range(len(self.batches)), "Calibrating"))
            return
        walker = LayerWalker(self.model, self.length, self.dtype)
        yield from (self._backwards if self.gradients else self._forwards)(walker, walker.first_inputs(self.batches))

    def _at_output(self, hidden: Tensor, index: int) -> Tensor:
        """The gradient at the final states of the batch of that index."""
        states, noise = hidden.detach().flatten(0, 1), self.noise[index].flatten(0, 1)
        emphasis = None if self.emphasis is None else self.emphasis[index].flatten()
        return sampled_gradient(OutputLayer.of(self.model), states, noise, self.embeddings, emphasis).view_as(hidden)

    @contextmanager
    def _capping(self, layers: Iterable[Layer]) -> Iterator[None]:
        """With `caps`, gradients are `capped` between layers, before attention spreads a huge one to other tokens."""

        def cap(_: nn.Module, __: Any, output: Any) -> None:
            states = output if isinstance(output, Tensor) else output[0]
            if states.requires_grad:
                states.register_hook(capped)

        with ExitStack() as hooks:
            for layer in layers if self.caps else ():
                hooks.enter_context(layer.module.register_forward_hook(cap))
            yield

    def _whole_model(self, index: int) -> Seen:
        model, modules, batch = self.model, set().union(*self.watched.values()), self.batches[index]
        with computing(model, self.dtype), self._capping(layers_of(model)):
            with _watching(modules) as (inputs, outputs), torch.set_grad_enabled(self.gradients):
                hidden = final_hidden(model, batch, embedded := embed(model, batch).requires_grad_(self.gradients))
            if not self.gradients:
                return inputs, {}
            wanted = [*outputs.values(), *([embedded] if self.embeddings else [])]
            gradients = list(torch.autograd.grad(hidden, wanted, self._at_output(hidden, index)))
        if self.embeddings is not None:
            self.embeddings.add_input(gradients.pop())
        return inputs, dict(zip(outputs, gradients, strict=True))

    def _each_batch(self, layer: Layer, step: Callable[[int], Seen]) -> Iterator[Seen]:
        # The weights are read once, but the reader's own sums must not run in the lower precision.
        with cast(layer.module, self.dtype, torch.float32):
            for index in range(len(self.batches)):
                with computing(layer.module, self.dtype):
                    seen = step(index)
                yield seen

    def _forwards(self, walker: LayerWalker, states: States) -> Iterator[Stage]:
        def step(index: int) -> Seen:
            with _watching(self.watched.get(layer.index, ())) as (inputs, _), torch.no_grad():
                output = walker.call(layer, states[index])
                states[index] = walker.in_place_of(output, spilled(output))
            return inputs, {}

        for layer in track(layers_of(self.model)[: max(self.watched) + 1], "Calibrating"):
            yield [layer.index] if layer.index in self.watched else [], self._each_batch(layer, step)

    def _last_gradient(self, walker: LayerWalker, index: int, batch: Tensor) -> Tensor:
        batch = batch.detach().requires_grad_()
        # The backward pass reads the norm's weights again, so they must still be cast.
        with at_the_output(self.model, self.dtype), cast(walker.norm, self.dtype, torch.float32), torch.enable_grad():
            hidden = walker.normed(batch)
            return spilled(torch.autograd.grad(hidden, batch, self._at_output(hidden, index))[0])

    def _backwards(self, walker: LayerWalker, states: States) -> Iterator[Stage]:
        """Every layer's inputs wait on disk. On the way back each layer runs again, this time for its gradients."""
        first, saved = 0 if self.embeddings else min(self.watched), []
        for layer in track(layers_of(self.model), "Calibrating, forwards"):
            if layer.index >= first:
                saved.append([walker.in_place_of(batch, spilled(batch)) for batch in states])
            states = walker.advance(layer, states)
        steps = track(list(enumerate(states)), "Calibrating, at the output")
        flowing = [self._last_gradient(walker, *step) for step in steps]

        def step(index: int) -> Seen:
            batch = walker.in_place_of(states[index], states[index].detach().requires_grad_())
            with (
                _watching(self.watched.get(layer.index, ())) as (inputs, outputs),
                torch.enable_grad(),
                self._capping([layer]),
            ):
                result = walker.call(layer, batch)
            *gradients, at_input = torch.autograd.grad(result, [*outputs.values(), batch], flowing[index].to(result))
            flowing[index] = spilled(at_input)
            return inputs, dict(zip(outputs, gradients, strict=True))

        for layer in track(layers_of(self.model)[first:][::-1], "Calibrating, backwards"):
            states = saved.pop()
            yield [layer.index] if layer.index in self.watched else [], self._each_batch(layer, step)
        if self.embeddings is not None:
            for token_ids, gradient in zip(self.batches, flowing, strict=True):
                self.embeddings.add_input(walker.embedding_gradient(token_ids, gradient))
        release()
