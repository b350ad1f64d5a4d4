"""Reading or sampling the text that edits measure a model on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from headshear.calibration.decoding import sample_sequences
from headshear.calibration.mix import sampling
from headshear.calibration.mix.emphasis import answer_emphasis
from headshear.calibration.options import Calibration, added_sequences, mix_turns
from headshear.calibration.sequences import Sequences, measurement_key
from headshear.data.reading_record import summary
from headshear.data.sources import MIX, SAMPLED, SELF, find_source
from headshear.data.turns import is_chat_model
from headshear.data.windows import (
    adds_bos,
    require_known_tokens,
    spread_sequences,
    warn_if_too_long,
    window_length,
    with_bos,
)
from headshear.models import Model, Tokenizer
from headshear.models.identity import tokenizer_digest
from headshear.system import Compute, InputError, log, warn
from headshear.system.disk_cache.entries import cached
from headshear.system.processes import agreed

Result = TypeVar("Result")
_UNSEEN_SEQUENCES, _UNSEEN_LENGTH = 8, 512


class Memo:
    """The latest result of some costly work."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Any] | None = None

    def get(self, key: Any, work: Callable[[], Result]) -> Result:
        """`work()`, unless it was also the last work done."""
        if self._latest is None or self._latest[0] != key:
            # Two may not fit in memory.
            self._latest = None
            self._latest = key, work()
        return self._latest[1]


class Calibrator:
    """Supplies calibration sequences on first use, so that edits which need no text read none."""

    def __init__(self, options: Calibration, tokenizer: Tokenizer | None, compute: Compute) -> None:
        self.options, self.compute, self._tokenizer = options, compute, tokenizer
        # Lets the trials of a sweep over budgets share one decomposition.
        self.memo = Memo()
        # What was read, in a form fit to record. None until something has been.
        self.resolved: Calibration | None = None
        # The files, layout, rows and first words of a text that has been read, as plain data.
        self.read: dict[str, Any] | None = None
        self._tokens: dict[int, Tensor] = {}

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("This edit measures the model on text. Pass tokenizer=... as well.")
        return self._tokenizer

    def read_so_far(self) -> list[Tensor]:
        return list(self._tokens.values())

    def forget_samples(self) -> None:
        """Let the model sample its text again, as it must once other edits have changed it."""
        if self.options.text in SAMPLED:
            self._tokens.clear()

    def _sampled(self, model: Model, text: str, count: int, length: int) -> Tensor:
        tokenizer = self.tokenizer
        key = measurement_key(model, self.compute) | {
            "count": count,
            "length": length,
            "tokenizer": tokenizer_digest(model, tokenizer),
        }
        key |= {"mix": sampling.VERSION} if text == MIX else {}
        sample = sampling.sample_mix if text == MIX else sample_sequences
        found = cached("samples", key, lambda: {"windows": sample(model, tokenizer, count, length, self.compute)})
        return found["windows"].clone() if text == MIX else self._with_bos(found["windows"].clone())

    def _described(self, text: str) -> str:
        if text == SELF:
            return "that the model samples itself"
        return f"that the model writes itself: {'conversations, ' * is_chat_model(self.tokenizer)}prose and code"

    def _with_bos(self, sequences: Tensor) -> Tensor:
        return with_bos(sequences, self.tokenizer) if adds_bos(self.tokenizer) else sequences

    def _from_text(self, length: int) -> Tensor:
        options = self.options
        source = find_source(options.text, "calibration", options.column)
        sequences, digest = spread_sequences(source, self.tokenizer, options.samples, length)
        if not agreed(digest):
            raise InputError(f"{source.name} differs between the machines. Give each the same files.", "calibration")
        self.read = source.record()
        log.info("%s", summary(self.read))
        log.info("Calibrating on %d x %d tokens of %s.", *sequences.shape, source.name)
        if options.sha256 not in (None, digest):
            warn(f"{source.name} is not the text that the recipe recorded, so the result will differ.")
        self.resolved = options.model_copy(update={"text": source.name, "sha256": digest})
        return sequences

    def windows(self, model: Model, length: int | None = None) -> Tensor:
        """Token sequences [samples, length] of the chosen text."""
        options, by_option = self.options, length is None
        length = length or window_length(options.seq_len, model)
        if length not in self._tokens:
            if options.text in SAMPLED:
                log.info("Calibrating on %d x %d tokens %s.", options.samples, length, self._described(options.text))
                sequences, self.resolved = self._sampled(model, options.text, options.samples, length), options
            else:
                sequences = self._with_bos(self._from_text(length))
            require_known_tokens(sequences, model, self.tokenizer, (self.resolved or options).text)
            # An edit that asks for a length of its own means to go past the model's.
            if by_option:
                warn_if_too_long(sequences, model)
            self._tokens[length] = sequences
        return self._tokens[length]

    def long_sequences(self, model: Model, count: int, length: int, text: str | None = None) -> Sequences:
        """[count, length] tokens of that text or else the chosen one, for an edit that needs a few long ones."""
        options = Calibration(text=text, samples=count) if text else self.options.model_copy(update={"samples": count})
        other = Calibrator(options, self.tokenizer, self.compute)
        # Under a key of their own, and kept only for `read_so_far`.
        sequences = self._tokens[-length] = other.windows(model, length)
        if not text:
            self.resolved = (other.resolved or self.options).model_copy(update={"samples": self.options.samples})
            self.read = other.read or self.read
        return Sequences(sequences, self.compute)

    def unseen(self, model: Model) -> list[Tensor]:
        """Prose of the model's own that no calibration has, if it can write any."""
        if self.tokenizer.bos_token_id is None and self.tokenizer.eos_token_id is None:
            return []
        other = Calibrator(
            self.options, self.tokenizer, self.compute.model_copy(update={"seed": self.compute.seed ^ 1})
        )
        length = min(_UNSEEN_LENGTH, window_length(self.options.seq_len, model))
        return [other._sampled(model, SELF, _UNSEEN_SEQUENCES, length)]

    def widened(self, model: Model, sequences: Tensor, by_default: bool) -> Sequences:
        """`sequences` and some of the model's own text, which keeps a fit from favouring one domain."""
        counts = {text: count for text, count in added_sequences(self.options, by_default).items() if count}
        if counts and self.tokenizer.bos_token_id is None and self.tokenizer.eos_token_id is None:
            if self.options.sampled:
                raise InputError("the tokenizer has no BOS or EOS to sample from. Set it to 0.", "calibration.sampled")
            log.info("Adding none of the model's own text: the tokenizer has no BOS or EOS to sample from.")
            counts = {}
        parts = [sequences]
        for text, count in counts.items():
            log.info("Adding %d sequences %s.", count, self._described(text))
            parts.append(self._sampled(model, text, count, sequences.shape[1]))
        tokens, turns = torch.cat(parts), mix_turns(self.options, self.tokenizer)
        return Sequences(tokens, self.compute, answer_emphasis(self.tokenizer, turns, tokens) if turns else None)
