"""Comparing a written file in llama.cpp with the model that it was scored as: tokens, logits, and stopping."""

import json
import re
from pathlib import Path

import gguf
import numpy as np

from headshear.data.turns import is_chat_model, prompt_text, turn_ends
from headshear.data.windows import encode
from headshear.formats.agreement import SHORT_TEXT, require_same_logits
from headshear.formats.gguf import programs
from headshear.formats.gguf.files import GgufFile, read_file
from headshear.formats.gguf.pairing import AWKWARD
from headshear.formats.gguf.vocabulary_reading import framing
from headshear.models import Model, Tokenizer
from headshear.system import RunError
from headshear.system.disk_cache.folder import scratch_folder

PROGRAMS = ("llama-tokenize", "llama-results", "llama-completion")
_QUESTION = [{"role": "user", "content": "What's 12 + 30?\nAnswer briefly."}]
# Some templates bring a long system prompt.
_CONTEXT = 2048
# On the CPU, and with nothing that a build chooses for itself.
_PLAINLY = ("-c", _CONTEXT, "-ngl", 0, "-fit", "off", "--no-escape")


def _spellings(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """llama.cpp starts anew after each special token, which gives SentencePiece another space there."""
    special = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
    return [encode(tokenizer, text), [token for piece in pieces if piece for token in encode(tokenizer, piece)]]


def _check_tokens(file: GgufFile, tokenizer: Tokenizer, text: str, what: str) -> None:
    options = "--stdin", "--ids", "--no-escape", "--no-bos", "--log-disable"
    theirs = json.loads(programs.run("llama-tokenize", "-m", file.path, *options, text=text).stdout)
    if theirs not in (ours := _spellings(tokenizer, text)):
        place = next((at for at, pair in enumerate(zip(theirs, ours[0], strict=False)) if len({*pair}) > 1), -1)
        found, wanted = (tokenizer.convert_ids_to_tokens(side[place:][:3]) for side in (theirs, ours[0]))
        raise RunError(f"llama.cpp splits {what} into other tokens than the model's tokenizer: {found}, not {wanted}.")


def _check_logits(file: GgufFile, model: Model, tokenizer: Tokenizer) -> str:
    with scratch_folder() as folder:
        options = "-p", SHORT_TEXT, "--output", folder / "results.gguf", "-fa", "off"
        programs.run("llama-results", "-m", file.path, *options, *_PLAINLY, *programs.threads())
        found = {own.name: np.array(own.data) for own in gguf.GGUFReader(folder / "results.gguf").tensors}
    tokens, first = found["tokens"].tolist(), framing(file)[0]
    if tokens != [first] * (first is not None) + encode(tokenizer, SHORT_TEXT):
        raise RunError("llama.cpp starts or ends a text with other tokens than the model's tokenizer.")
    block = max(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[own.type_name]][0] for own in file.entries.values())
    return require_same_logits(model, tokens, found["logits"], "llama.cpp", block if block > 1 else None)


def _check_stop(file: GgufFile, tokenizer: Tokenizer, prompt: str) -> None:
    """The answer is made to choose its last token at once, so that this holds however well the model writes."""
    if (stop := min(turn_ends(tokenizer), default=tokenizer.eos_token_id)) is None:
        return
    options = "-p", prompt, "-n", 4, "--temp", 0, "--logit-bias", f"{stop}+10000", "-no-cnv", "--no-warmup"
    # What it prints last is sometimes lost as it exits. The session's file lists the tokens that it went on from.
    with scratch_folder() as folder:
        saving = "--prompt-cache", folder / "session", "--prompt-cache-all"
        programs.run("llama-completion", "-m", file.path, *options, *saving, *_PLAINLY, *programs.threads())
        words = np.fromfile(folder / "session", np.int32, 3 + _CONTEXT)
    if words[3:][: words[2]][-2:].tolist() == [stop, stop]:
        raise RunError(f"llama.cpp does not stop at {tokenizer.convert_ids_to_tokens(stop)}, which ends an answer.")


def checked(path: Path, model: Model, tokenizer: Tokenizer) -> str:
    """A sentence for the verdict."""
    if absent := programs.missing(*PROGRAMS):
        return f"The file was not checked in llama.cpp, since {absent[0]} was not on the PATH."
    file, build = read_file(path), programs.build("llama-results")
    prompt = prompt_text(tokenizer, _QUESTION, "") if is_chat_model(tokenizer) else SHORT_TEXT
    try:
        _check_tokens(file, tokenizer, AWKWARD, "a text")
        _check_tokens(file, tokenizer, prompt, "a chat prompt")
        nearness = _check_logits(file, model, tokenizer)
        _check_stop(file, tokenizer, prompt)
    except RunError as error:
        raise RunError(
            f"{path.name} failed its check in llama.cpp {build}. {error} Try a newer llama.cpp, of the converter's "
            "version if you used one. To go without the check, take llama.cpp off the PATH."
        ) from None
    return f"Checked in llama.cpp {build}: the tokens are the same, the logits {nearness}, and an answer stops."
