"""A smaller KV cache: heads that look only nearby keep a window of tokens."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from headshear.admission.edits import admit
from headshear.calibration.calibrator import Calibrator
from headshear.calibration.needs import backward_work, sampling_needs
from headshear.calibration.options import Calibration
from headshear.compress.kv_windows.by_head import HeadChoices
from headshear.compress.kv_windows.by_layer import LayerChoices
from headshear.data.planting import LONG_CONTEXT, SHORTEST_WINDOW
from headshear.data.sources import PYDOC_END, SAMPLED
from headshear.data.windows import MAX_SEQ_LEN, require_bounded, require_within_reach
from headshear.editors.base import Edit
from headshear.editors.selection import HeadSelection, Selection, heads_in
from headshear.execution.workload import Needs, Workload
from headshear.models import dimensions, outlined
from headshear.models.anatomy import Layer, Model, attention_layers, layers_of
from headshear.models.changes.plans import Plan, Sliding
from headshear.models.changes.sliding_class import sliding_obstacle
from headshear.models.costs import CACHE_DTYPE, LLAMA_CPP, kv_cache_bytes
from headshear.system import Count, InputError, Share, Step, warn

_LONGEST_BUILT_IN = 32768


class Window(Edit):
    """Each key-value head keeps its first `sinks` tokens and a window of recent ones, or everything.

    `remove` is a share of the 16-bit cache at `context` tokens, and the windows are then chosen on `samples` windows
    of text. `size` sets them by hand. With `stock`, whole layers slide, in a class that needs no custom code.
    """

    effect = "A smaller KV cache"
    budget_options = ("remove", "size")

    type: Literal["window"] = "window"
    remove: Share | None = None
    size: Annotated[Count, Field(le=MAX_SEQ_LEN)] | None = None
    # By default 4,096, or the model's own length if that is less.
    context: Annotated[int, Field(ge=SHORTEST_WINDOW, le=MAX_SEQ_LEN)] | None = None
    sinks: Annotated[int, Field(ge=0, le=1024)] = 4
    cache_bits: Literal[8, 16] = 16
    stock: bool = False
    # In place of the recipe's calibration text. It is the default where the recipe names none.
    text: Literal["pydoc-end"] | None = None
    # Whose way of holding a window `remove` counts by. It follows from the recipe's format.
    runtime: Literal["llama.cpp"] | None = None
    samples: Count = 4
    layers: Selection | None = None
    heads: HeadSelection | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.remove is not None and self.size is not None:
            raise ValueError("remove and size both say how much to keep. Give one of them.")
        if self.remove is None and self.size is None and self.cache_bits == 16:
            raise ValueError("say how much to keep: remove: 0.5, size: 256 or cache_bits: 8.")
        if self.stock and self.cache_bits == 8:
            raise ValueError(
                "a stock checkpoint has no say in its cache's bits. Drop `cache_bits`, and ask the runtime."
            )
        if self.stock and self.heads is not None:
            raise ValueError("in a stock checkpoint a layer's heads slide together. Drop heads, and choose layers.")
        if self.stock and self.size == 1:
            raise InputError("stock sliding layers need a window of 2 or more.", "size")
        require_bounded(self.samples, self.context)
        return self

    def cache_context(self, declared: int) -> int:
        return self.context or min(LONG_CONTEXT, declared)

    def cache_bytes(self, model: Model) -> int:
        context = self.cache_context(dimensions(model).context)
        if self.remove is None:
            return kv_cache_bytes(outlined(model, self.outline(model)), CACHE_DTYPE, context)
        return int(kv_cache_bytes(model, CACHE_DTYPE, context) * (1 - self.remove))

    def for_default_text(self, model: Model) -> Self:
        """A model's own samples are short, so they show nothing of how it reads a long document."""
        fits = (self.remove or self.stock) and self.cache_context(dimensions(model).context) <= _LONGEST_BUILT_IN
        return self.model_copy(update={"text": PYDOC_END}) if fits else self

    def for_runtime(self, runtime: str | None) -> Self:
        return self.model_copy(update={"runtime": runtime}) if runtime == LLAMA_CPP and self.stock else self

    def default_tasks(self) -> list[dict[str, Any]]:
        return [{"task": "recall", "seq_len": self.context}]

    def needs(self, load: Workload, calibration: Calibration) -> Needs:
        if not (self.remove or self.stock):
            return Needs()
        length = self.cache_context(load.size.context)
        memory, work = sampling_needs(load, self.samples * (calibration.text in SAMPLED and not self.text), length)
        states = 4 * load.size.hidden * length * self.samples
        passing = 3 * max(load.saved(length, length), load.logits(length))
        memory["choosing windows"] = load.one_layer() + states * (1 if load.is_large else 4) + passing
        work[Step.CALIBRATING] = backward_work(load, self.samples, length, True) * (1.5 if self.stock else 1.1)
        return Needs(memory, scratch=states * (len(load.layers) + 3), work=work)

    def _chosen(self, model: Model) -> dict[int, list[int]]:
        """The key-value heads that may take a window, by layer."""
        admit(model, self.type)
        fit, chosen = [layer for layer in attention_layers(model) if layer.heads.own_keys], {}
        for index, heads in heads_in(self.layers, self.heads, fit, model, "keys of its own").items():
            layer = Layer(model, index)
            group = layer.heads.heads // layer.heads.kv_heads
            chosen[index] = sorted({head // group for head in heads})
            if lacking := {first * group + member for first in chosen[index] for member in range(group)} - set(heads):
                raise InputError(
                    f"in layer {index}, head {min(lacking)} shares its keys with a chosen head, so they share "
                    f"a window. Choose whole groups of {group}.",
                    "heads",
                )
        return chosen

    def _choices(self, model: Model) -> HeadChoices | LayerChoices:
        context = self.cache_context(dimensions(model).context)
        if not self.stock:
            return HeadChoices(model, self._chosen(model), context, self.sinks, self.cache_bits)
        if reason := sliding_obstacle(model):
            raise InputError(f"{reason}. Without stock, the checkpoint brings its own code.", "stock")
        return LayerChoices(model, list(self._chosen(model)), context, self.runtime)

    def check(self, model: Model) -> None:
        choices = self._choices(model)
        if self.remove or self.stock:
            require_within_reach("context", choices.context, model, times=4)
        if self.remove is None:
            return
        if any("window" in layer.settings for layer in layers_of(model)):
            raise InputError("the model has windows already. Start from the original, or set them by size.", "remove")
        if self.remove > (most := choices.most_removable()):
            raise InputError(
                f"got {self.remove}, but windows can take at most {int(most * 1000) / 1000} of the cache at "
                f"{choices.context:,} tokens. Ask for less, or for a longer context.",
                "remove",
            )

    def outline(self, model: Model) -> Plan:
        if isinstance(choices := self._choices(model), LayerChoices):
            return Plan(sliding=Sliding(self.size or choices.context, tuple(choices.layers)))
        return choices.by_hand(choices.context if self.remove else self.size)

    def plan(self, model: Model, calibrator: Calibrator) -> Plan:
        choices = self._choices(model)
        if self.size and self.size >= choices.context:
            warn(f"A window of {self.size:,} tokens saves nothing at a context of {choices.context:,}.", public=True)
        if isinstance(choices, HeadChoices) and not self.remove:
            return choices.by_hand(self.size)
        if not (self.remove or self.size):
            return Plan()
        sequences = calibrator.long_sequences(model, self.samples, choices.context, self.text)
        if (length := sequences.tokens.shape[1]) < choices.context:
            raise InputError(
                f"the text has {length:,} tokens, and windows are chosen on whole contexts of "
                f"{choices.context:,}. Give more text, or a shorter context.",
                "calibration",
            )
        if choices.context > (declared := dimensions(model).context):
            warn(
                f"The context of {choices.context:,} tokens exceeds the {declared:,} that the model was trained on.",
                public=True,
            )
        if isinstance(choices, LayerChoices) and self.size:
            return choices.at_size(sequences, self.size)
        return choices.removing(sequences, self.remove or 0.0)
