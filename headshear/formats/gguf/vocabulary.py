"""A tokenizer as llama.cpp's metadata. One whose pipeline llama.cpp is not known to follow is refused."""

import json
from collections import Counter
from typing import Any

from gguf import TokenType

from headshear.checkpoints.splitting import as_published
from headshear.formats.gguf.converter import WAY_TO_IT
from headshear.formats.gguf.pipelines import PIPELINES, SPACE, SPACE_PREFIXES, splits_of, steps_of
from headshear.formats.gguf.special_tokens import chat_template_fields, special_token_fields
from headshear.models import Model, Tokenizer, dimensions
from headshear.system import InputError

TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
NFC = "tokenizer.ggml.normalizer.nfc"
# llama.cpp has only add_space_prefix. This lets headshear read back the very tokenizer that it wrote.
SPACE_PREFIX = "tokenizer.headshear.space_prefix"
_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}


def _unknown(what: str) -> InputError:
    return InputError(f"llama.cpp is not known to tokenize as this model does: {what}. {WAY_TO_IT}", "format")


def description_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Its tokenizer.json."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _unknown(f"a {type(tokenizer).__name__} has no tokenizer.json")
    return json.loads(as_published(tokenizer).backend_tokenizer.to_str())


def _in_words(description: dict[str, Any]) -> str:
    stages = {stage: steps_of(description[stage]) for stage in ("normalizer", "pre_tokenizer")}
    text = json.dumps(stages | {"ignore_merges": description["model"]["ignore_merges"]}, ensure_ascii=False)
    return f"its pipeline is {text[:600]}"


def _byte_level(description: dict[str, Any]) -> dict[str, Any]:
    bpe, normalizer = description["model"], steps_of(description["normalizer"])
    found = tuple(steps_of(description["pre_tokenizer"])), bpe["ignore_merges"]
    known = [one for one in PIPELINES if (one.steps, one.ignore_merges) == found]
    if not known or normalizer not in ([], [{"type": "NFC"}]):
        raise _unknown(_in_words(description))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": min(known, key=lambda one: one.nfc != bool(normalizer)).names[0],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
        NFC: bool(normalizer),
    }


def _sentencepiece(description: dict[str, Any], tokens: list[str], types: list[int]) -> dict[str, Any]:
    """llama.cpp joins the two neighbours that spell the token of highest score, so a merge's rank is its score."""
    bpe, found = description["model"], (steps_of(description["normalizer"]), steps_of(description["pre_tokenizer"]))
    prefix = next((name for name, steps in SPACE_PREFIXES.items() if steps == found), None)
    if prefix is None or bpe["ignore_merges"]:
        raise _unknown(_in_words(description))
    if missing := _BYTE_TOKENS - set(tokens):
        raise _unknown(f"it falls back on bytes, but has no token {min(missing)}")
    merges = [tuple(pair) for pair in bpe["merges"]]
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    if unlisted := {split for token in pieces for split in splits_of(token, pieces)}.difference(merges):
        raise _unknown(f"its merges are not SentencePiece's, since they never join {min(unlisted)}")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "tokenizer.ggml.add_space_prefix": prefix not in ("none", "never"),
        SPACE_PREFIX: prefix,
    }


def _tokens(description: dict[str, Any], rows: int) -> tuple[list[str], list[int]]:
    """One for each row of the embedding. An added token beyond them is one that the model cannot take anyway."""
    bpe = description["model"]
    by_bytes = bpe["byte_fallback"]
    if (last := max(bpe["vocab"].values())) >= rows:
        raise InputError(
            f"its tokenizer has ids up to {last}, and its embedding {rows} rows. Use its own one.", "model"
        )
    found = {
        index: (token, TokenType.BYTE if by_bytes and token in _BYTE_TOKENS else TokenType.NORMAL)
        for token, index in bpe["vocab"].items()
    }
    for added in description["added_tokens"]:
        token, kind = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        if rules := [rule for rule in ("lstrip", "rstrip", "single_word") if added[rule]]:
            raise _unknown(f"its token {token!r} has the rule {rules[0]}")
        if by_bytes and SPACE in token and not added["special"]:
            # It matches spaces only in text that a normalizer has marked. Otherwise ordinary text never meets it.
            if added["normalized"] and description["normalizer"]:
                token = token.replace(SPACE, " ")
            elif token in bpe["vocab"]:
                continue
            else:
                raise _unknown(f"it would also make the added token {token!r} out of ordinary words")
        found[added["id"]] = token, TokenType.UNKNOWN if by_bytes and token == bpe["unk_token"] else kind
    listed = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(rows)]
    [(commonest, count)] = Counter(token for token, _ in listed).most_common(1)
    if count > 1:
        raise _unknown(f"it would see the token {commonest!r} twice")
    return [token for token, _ in listed], [int(kind) for _, kind in listed]


def tokenizer_fields(model: Model, tokenizer: Tokenizer) -> dict[str, Any]:
    description = description_of(tokenizer)
    bpe = description["model"]
    if bpe["type"] != "BPE":
        raise _unknown(f"it is a {bpe['type']} tokenizer, and not BPE")
    if options := [key for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if bpe[key]]:
        raise _unknown(f"its BPE sets {options[0]}")
    if not bpe["merges"]:
        raise _unknown("its BPE has no merges")
    tokens, types = _tokens(description, dimensions(model).vocabulary)
    fields = _sentencepiece(description, tokens, types) if bpe["byte_fallback"] else _byte_level(description)
    fields |= {TOKENS: tokens, TOKEN_TYPES: types, "tokenizer.ggml.clean_spaces": False}
    return fields | special_token_fields(model, tokenizer, tokens) | chat_template_fields(tokenizer)
