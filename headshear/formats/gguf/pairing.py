"""Scoring a file beside its checkpoint: text through one tokenizer, and chats as llama.cpp holds them."""

import copy
from pathlib import Path

from gguf import TokenType

from headshear.data.turns import ChatRules, is_chat_model
from headshear.data.windows import adds_bos, encode
from headshear.formats.gguf.files import GgufFile, read_file
from headshear.formats.gguf.pipelines import SPACE
from headshear.formats.gguf.reading import read_tokenizer
from headshear.formats.gguf.special_tokens import KNOWN_STOPS, STOPS
from headshear.formats.gguf.vocabulary import TOKEN_TYPES, TOKENS
from headshear.formats.gguf.vocabulary_reading import chat_template, framing, role_tokens
from headshear.models import Tokenizer
from headshear.system import InputError, warn

# What llama.cpp chats in where a file has no template.
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Pre-tokenizers differ on digits, contractions, runs of spaces, capitals and accents.
AWKWARD = "It's 1234567 or  42, I'LL say:\n\n    x = theCamelCase(a_b) + 3.14 # the other naïve café, 你好!\n"


def foreign_token(file: GgufFile, tokenizer: Tokenizer) -> int | None:
    """The first ordinary token of the file that the tokenizer has not. The converter respells spaces and pads."""
    theirs, tokens = {index: token for token, index in tokenizer.get_vocab().items()}, file.get(TOKENS, ())
    for index, (token, kind) in enumerate(
        zip(tokens, file.get(TOKEN_TYPES, [TokenType.NORMAL] * len(tokens)), strict=False)
    ):
        if kind == TokenType.NORMAL and theirs.get(index, "").replace(SPACE, " ") != token.replace(SPACE, " "):
            return index
    return None


def _own_tokenizer(path: Path) -> Tokenizer | None:
    try:
        return read_tokenizer(path)
    except InputError:
        return None


def borrowing(path: Path, theirs: Tokenizer) -> Tokenizer | None:
    """The checkpoint's tokenizer with the file's template and EOS, or None if the two have other vocabularies."""
    file = read_file(path)
    if not file.get(TOKENS) or foreign_token(file, theirs) is not None:
        return None
    borrowed = copy.deepcopy(theirs)
    borrowed.chat_template = chat_template(file) or (_CHATML if is_chat_model(theirs) else None)
    borrowed.eos_token = role_tokens(file).get("eos_token", theirs.eos_token)
    if is_chat_model(theirs) and not chat_template(file):
        warn("The GGUF file has no chat template, so it chats in ChatML, as it would in llama.cpp.", public=True)
    if (own := _own_tokenizer(path)) is None:
        warn(
            "The GGUF file's own splitting of text was not checked, since it names no pre-tokenizer that headshear "
            "knows. It is scored on the checkpoint's tokens.",
            public=True,
        )
    elif encode(own, AWKWARD) != encode(theirs, AWKWARD):
        warn(
            "The GGUF file splits text into other tokens than the checkpoint does. Texts are scored on the "
            "checkpoint's tokens, so the file may do worse in llama.cpp.",
            public=True,
        )
    # For a chat model the prompt decides, and the chat task compares those.
    if not is_chat_model(theirs) and framing(file) != (theirs.bos_token_id if adds_bos(theirs) else None, None):
        warn("The GGUF file puts other BOS or EOS tokens around a text than the checkpoint does.", public=True)
    return borrowed


def chat_rules(path: Path, borrowed: Tokenizer | None) -> ChatRules:
    file = read_file(path)
    if borrowed is None:
        tokenizer = read_tokenizer(path)
    else:
        tokenizer = _own_tokenizer(path) or copy.deepcopy(borrowed)
        tokenizer.chat_template, tokenizer.bos_token = borrowed.chat_template, role_tokens(file).get("bos_token")
    tokens = file.get(TOKENS)
    stops = {*map(file.get, STOPS), tokenizer.eos_token_id, *(at for at, t in enumerate(tokens) if t in KNOWN_STOPS)}
    return ChatRules(tokenizer, tuple(sorted(stops & set(range(len(tokens))))), *framing(file))
