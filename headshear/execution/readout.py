"""A model's logits in two steps: its final states, which are small, and its output layer.

Where the second is not a plain linear layer, the model's own logits stand in for the states.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from headshear.models import Model
from headshear.models.describing.behaviour import differs
from headshear.models.describing.profiles import Unfit, failure
from headshear.models.describing.tiny_models import probe_tokens
from headshear.models.description import decoder_of, dimensions
from headshear.system import InputError, first_line
from headshear.system.capacity import block_bytes
from headshear.system.devices import is_accelerator
from headshear.system.disk_cache.mapped import is_large, is_streamed, release

# Logits held at once. On a CPU their float32 copy stays under the size from which malloc maps fresh pages.
_CPU_LOGITS = 2**22
CPU_TILE_TOKENS = 1024
# A streamed head is read again for each chunk of rows, so its chunks are larger.
_STREAMED_ROWS = 128


def logits_at_once(device: torch.device) -> int:
    return block_bytes(device) // 4 if is_accelerator(device) else _CPU_LOGITS


def embed(model: Model, token_ids: Tensor) -> Tensor:
    return model.get_input_embeddings()(token_ids).float()


@contextmanager
def within_context(model: Model, tokens: int) -> Iterator[None]:
    """A model with a table of positions fails on an index past its end."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if tokens <= (context := dimensions(model).context) or "memory" in str(error):
            raise
        raise InputError(
            f"the model cannot read {tokens:,} tokens ({first_line(error)}). Use {context:,} or fewer.", "seq_len"
        ) from None


def run_on(module: Any, model: Model, token_ids: Tensor, given: Tensor | None = None) -> Any:
    """The outputs of the model or its decoder. What `embed` has made may be `given`, to take the gradient there.

    It needs the tokens too, since some decoders look them up for each layer, or scale only their own embeddings.
    """
    embeddings = embed(model, token_ids) if given is None else given
    # A copy, since some decoders scale it in place.
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: embeddings.view_as(output).clone() if output.numel() == embeddings.numel() else None
    )
    with hook, within_context(model, embeddings.shape[1]):
        return module(input_ids=token_ids, use_cache=False)


def scaled(model: Model, states: Tensor) -> Tensor:
    """The states take the logits' scale, so that nothing after them needs to know of it."""
    return states if (scale := dimensions(model).logit_scale) == 1 else states * scale


def _decoded(model: Model, token_ids: Tensor, embeddings: Tensor | None = None) -> Tensor:
    return scaled(model, run_on(decoder_of(model), model, token_ids, embeddings)[0])


def final_hidden(model: Model, token_ids: Tensor, embeddings: Tensor | None = None) -> Tensor:
    """What the `OutputLayer` receives [batch, tokens, hidden]."""
    if failure(model, check_readout):
        _own_vocabulary(model)
        return run_on(model, model, token_ids, embeddings).logits.float()
    return _decoded(model, token_ids, embeddings)


@dataclass(frozen=True)
class OutputLayer:
    """A model's output layer. It outlives the model's edits, so that an original can be compared with later."""

    weight: Tensor
    softcap: float | None
    # For a weight that stays in its file, or is too large to cast whole: the precision that each tile is cast to.
    streamed_as: torch.dtype | None = None
    bias: Tensor | None = None

    @classmethod
    def of(cls, model: Any) -> "OutputLayer":
        """Call inside `computing` or `at_the_output`, so that the head is in the precision of the run."""
        if failure(model, check_readout):
            return OwnLogits(torch.empty(_own_vocabulary(model), 0, device=model.device), None)
        return cls._linear(model)

    @classmethod
    def _linear(cls, model: Any) -> "OutputLayer":
        output, size = model.get_output_embeddings(), dimensions(model)
        kind = model.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        by_tiles = is_streamed(output) or (output.weight.dtype != dtype and is_large(model))
        bias = None if output.bias is None else output.bias.detach().float() * size.logit_scale
        return cls(output.weight.detach(), size.logit_cap, dtype if by_tiles else None, bias)

    @property
    def dtype(self) -> torch.dtype:
        return self.streamed_as or self.weight.dtype

    def chunks(self, rows: int) -> list[slice]:
        size = logits_at_once(self.weight.device) // len(self.weight)
        size = max(size, _STREAMED_ROWS if self.streamed_as else 32)
        return [slice(start, start + size) for start in range(0, rows, size)]

    def _product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if self.streamed_as is None:
            return linear(hidden, weight).float()
        logits = hidden.new_empty(*hidden.shape[:-1], len(weight), dtype=torch.float32)
        for tile, part in zip(weight.split(CPU_TILE_TOKENS), logits.split(CPU_TILE_TOKENS, -1), strict=True):
            part.copy_(linear(hidden, tile.to(self.dtype)))
            if weight.is_cpu:
                release()
        return logits

    def logits(self, hidden: Tensor, tokens: slice | Tensor = slice(None)) -> Tensor:
        logits = self._product(hidden.to(self.weight.device, self.dtype), self.weight[tokens])
        logits = logits if self.bias is None else logits + self.bias[tokens]
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def state_gradient(self, gradient: Tensor) -> Tensor:
        """The gradient at the states, given that [rows, vocabulary] at the logits before any cap."""
        size = CPU_TILE_TOKENS if self.streamed_as else len(self.weight)
        tiles = zip(gradient.to(self.dtype).split(size, -1), self.weight.split(size), strict=True)
        return torch.stack([linear(part, tile.to(self.dtype).T).float() for part, tile in tiles]).sum(0)

    def of_tokens(self, tokens: Tensor) -> "OutputLayer":
        """The layer for these tokens alone, in float32 on the CPU."""
        bias = None if self.bias is None else self.bias[tokens].cpu()
        return OutputLayer(self.weight[tokens].float().cpu(), self.softcap, bias=bias)

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).log_softmax(-1)


@dataclass(frozen=True)
class OwnLogits(OutputLayer):
    """For states that are the logits already. Its weight has a row for each token, and no columns."""

    kept: slice | Tensor | None = None

    def logits(self, hidden: Tensor, tokens: slice | Tensor = slice(None)) -> Tensor:
        logits = hidden if self.kept is None else hidden[..., self.kept]
        return logits[..., tokens].to(self.weight.device, torch.float32, copy=True)

    def of_tokens(self, tokens: Tensor) -> OutputLayer:
        return OwnLogits(self.weight[tokens].cpu(), None, kept=tokens)


@torch.no_grad()
def _causal_logits(model: Model) -> Tensor | None:
    """None if a token changes what is predicted before it."""
    tokens = probe_tokens().to(model.device) % dimensions(model).vocabulary
    other = torch.cat([tokens[:, :6], tokens[:, :6].flip(1)], 1)
    first, second = (model(input_ids=row, use_cache=False).logits.float() for row in (tokens, other))
    is_exact = model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type)
    # NaN is reported where the logits are used.
    looks_ahead = first.isfinite().all() and differs(first[:, :6], second[:, :6], 1e-5 if is_exact else 1e-2)
    return None if looks_ahead or first.shape[1] != tokens.shape[1] else first


def _own_vocabulary(model: Any) -> int:
    """The width of its own logits. Nothing else has shown such a model to be causal, so that is tried once."""
    if "headshear_vocabulary" not in vars(model):
        if (logits := _causal_logits(model)) is None:
            raise InputError(
                f"this {model.config.model_type} sees the tokens that it is to predict, so its losses would "
                "mean nothing. Use a causal language model.",
                "model",
            )
        model.headshear_vocabulary = logits.shape[-1]
    return model.headshear_vocabulary


def check_readout(model: Model) -> None:
    """our logits are the model's own"""
    if (logits := _causal_logits(model)) is None:
        raise Unfit("a token changes what is predicted before it")
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise Unfit("it has no linear output layer")
    if differs(OutputLayer._linear(model).logits(_decoded(model, probe_tokens())), logits):
        raise Unfit("its logits are not a scaled linear map of its decoder's states")
