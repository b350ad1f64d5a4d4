"""The ways of splitting text that llama.cpp knows by name, in the form that tokenizer.json gives them."""

from dataclasses import dataclass
from typing import Any

SPACE = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGITS = {"type": "Digits", "individual_digits": True}


def _bytes(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _by_pattern(*choices: str) -> tuple[dict[str, Any], ...]:
    split = {"type": "Split", "pattern": {"Regex": "|".join(choices)}, "behavior": "Isolated", "invert": False}
    return split, _bytes(False)


def _words(numbers: str) -> tuple[dict[str, Any], ...]:
    return _by_pattern(_CONTRACTIONS, _LEAD + r"\p{L}+", numbers, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)


def _cased_words(ending: str, numbers: str) -> tuple[dict[str, Any], ...]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return _by_pattern(*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)


@dataclass(frozen=True)
class Pipeline:
    """A byte-level BPE's. The first name is written, and all are read."""

    names: tuple[str, ...]
    steps: tuple[dict[str, Any], ...]
    ignore_merges: bool = False
    # Whether the tokenizers that go by these names first compose accents, for files that do not say.
    nfc: bool = False


PIPELINES = (
    Pipeline(("gpt-2", "phi-2"), (_bytes(True),)),
    Pipeline(("olmo", "mpt"), (_bytes(True),), nfc=True),
    Pipeline(("smollm", "starcoder", "refact", "codeshell"), (_DIGITS, _bytes(True))),
    Pipeline(("llama-bpe", "llama3", "llama-v3"), _words(r"\p{N}{1,3}"), ignore_merges=True),
    Pipeline(("dbrx", "smaug-bpe"), _words(r"\p{N}{1,3}")),
    Pipeline(("qwen2", "deepseek-r1-qwen"), _words(r"\p{N}"), nfc=True),
    Pipeline(("tekken",), _cased_words("", r"\p{N}"), ignore_merges=True),
    Pipeline(("gpt-4o",), _cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}")),
)

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# The normalizers and pre-tokenizers of a SentencePiece-style BPE, by where they put a space before the text.
SPACE_PREFIXES: dict[str, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {
    "every_piece": ([{"type": "Prepend", "prepend": SPACE}, _MARK_SPACES], []),
    "none": ([_MARK_SPACES], []),
    **{
        scheme: ([], [{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}])
        for scheme in ("first", "always", "never")
    },
}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer's or pre-tokenizer's steps, each in one spelling."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [step for part in stage.get("normalizers", stage.get("pretokenizers", ())) for step in steps_of(part)]
    if stage["type"] == "ByteLevel":
        return [stage | {"trim_offsets": True}]
    # The known patterns match every character, so keeping only their matches is the same as isolating them.
    if stage["type"] == "Split" and (stage["behavior"], stage["invert"]) == ("Removed", True):
        return [stage | {"behavior": "Isolated", "invert": False}]
    return [stage]


def splits_of(token: str, pieces: set[str]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that spell a token."""
    return [(token[:at], token[at:]) for at in range(1, len(token)) if token[:at] in pieces and token[at:] in pieces]
