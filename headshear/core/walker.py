"""Running a model one decoder layer at a time, and listening to its modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headshear.core.anatomy import Layer, Model, layers_of
from headshear.core.devices import computing
from headshear.core.logits import embed, final_hidden
from headshear.core.runtime.families import family_of

_BATCH_TOKENS = 1024
Listener = Callable[[Tensor, Tensor], None]


@contextmanager
def listening(listeners: Iterable[tuple[nn.Module, Listener]]) -> Iterator[None]:
    """Call each listener with its module's input and output, whenever the module runs."""
    with ExitStack() as stack:
        for module, listener in listeners:
            stack.enter_context(module.register_forward_hook(lambda _, args, out, call=listener: call(args[0], out)))
        yield


class LayerWalker:
    """Calls single layers on windows of one length, with the masks and RoPE tables that the model would pass."""

    def __init__(self, model: Model, window: Tensor, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.keywords: list[dict[str, Any]] = []
        with ExitStack() as stack, computing(model, dtype), torch.no_grad():
            for layer in layers_of(model):
                remember = layer.module.register_forward_pre_hook(
                    lambda _, args, kwargs: self.keywords.append(kwargs), with_kwargs=True
                )
                stack.enter_context(remember)
            final_hidden(model, embed(model, window[None].to(model.device)))

    @torch.no_grad()
    def first_inputs(self, windows: Tensor) -> Tensor:
        """What the first layer receives [windows, tokens, hidden]."""
        return embed(self.model, windows.to(self.model.device))

    @torch.no_grad()
    def advance(self, layer: Layer, states: Tensor) -> None:
        """Replace the layer's inputs [windows, tokens, hidden] with its outputs."""
        with computing(layer.module, self.dtype):
            for batch in states.split(max(1, _BATCH_TOKENS // states.shape[1])):
                batch.copy_(layer.module(batch, **self.keywords[layer.index]))

    @torch.no_grad()
    def finish(self, first: int, inputs: Tensor) -> Tensor:
        """What the output head receives if layer `first` receives `inputs`."""
        states = inputs.clone()
        for layer in layers_of(self.model)[first:]:
            self.advance(layer, states)
        norm = getattr(self.model.base_model, family_of(self.model.config).final_norm)
        with computing(norm, self.dtype):
            return norm(states)
