"""Which text a model is measured on, and the defaults that suit a job."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from headshear.calibration.mix import sampling
from headshear.calibration.sequences import TOKENS_PER_INPUT
from headshear.data.given import Text
from headshear.data.sources import MIX, SAMPLED, SELF, find_source
from headshear.data.turns import Turns, is_chat_model
from headshear.data.windows import require_bounded, window_length
from headshear.models import Model, Tokenizer
from headshear.system import Count, InputError, Options, Share

_MIX_SHARE = 0.2
# Sampling a sequence costs as much as calibrating on it, and Q and K alone need less text than the rest.
_SAMPLED_FOR_QK = 16


class Calibration(Options):
    """The calibration text: `samples` sequences of `seq_len` tokens, spread evenly over `text`.

    What is not given follows from the model and the edits.
    """

    text: Text = SELF
    samples: Count = 32
    seq_len: Annotated[int, Field(ge=2)] | None = None
    column: str | None = None
    # Sequences of `self` to add. By default, when MLPs are cut or rounded, enough that with those of the mix
    # they make half of `samples`, and else none.
    sampled: Annotated[int, Field(ge=0)] | None = None
    # Sequences of `mix` are added to the text's, until they are this share of the two.
    mix_share: Share | None = None
    # What a saved recipe recorded of its text. A different text draws a warning.
    sha256: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_recorded(cls, values: Any) -> Any:
        """A saved recipe states all that it used, so one without a mix share had none."""
        return {"mix_share": 0.0} | values if isinstance(values, dict) and values.get("sha256") else values

    @model_validator(mode="after")
    def _bounded(self) -> "Calibration":
        if self.mix_share and self.text in SAMPLED:
            raise InputError(f"it adds to a text of your own, not to {self.text!r}. Name one, or drop it.", "mix_share")
        require_bounded(self.samples + sum(added_sequences(self, False).values()), self.seq_len)
        return self

    def for_job(self, model: Model, is_chat: bool, only_qk: bool, widest: int) -> "Calibration":
        """With every default filled in, for a job that measures inputs up to `widest` wide.

        A chat model's answers are so predictable that it needs all the sequences.
        """
        given = self.model_fields_set
        text = self.text if "text" in given else MIX if is_chat else SELF
        samples = self.samples
        if "samples" not in given:
            enough = -(-TOKENS_PER_INPUT * widest // window_length(self.seq_len, model))
            samples = max(enough, _SAMPLED_FOR_QK if text == SELF and only_qk else samples)
        share = _MIX_SHARE if self.mix_share is None and text not in SAMPLED else self.mix_share
        return self.model_copy(update={"text": text, "samples": samples, "mix_share": share})

    def check(self) -> None:
        try:
            if self.text not in SAMPLED:
                find_source(self.text, "calibration", self.column)
        except InputError as error:
            raise error.at("calibration") from None


def added_sequences(options: Calibration, by_default: bool) -> dict[str, int]:
    """How many sequences of each sampled text join those of `options.text`."""
    share = options.mix_share or 0
    mixed = max(1, round(options.samples * share / (1 - share))) if share else 0
    usual = max(0, options.samples // 2 - mixed) if by_default and options.text not in SAMPLED else 0
    return {MIX: mixed, SELF: usual if options.sampled is None else options.sampled}


def mix_turns(options: Calibration, tokenizer: Tokenizer | None) -> Turns | None:
    """The turns of the mix's conversations, if the calibration has any. A template that cannot give them is refused."""
    has_chats = (options.text == MIX or options.mix_share) and is_chat_model(tokenizer)
    return Turns.of(tokenizer, sampling.WAY_OUT) if has_chats else None
