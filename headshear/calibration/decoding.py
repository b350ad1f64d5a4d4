"""Text that a model samples itself, freely or between given tokens."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.data.turns import is_chat_model
from headshear.data.windows import encode
from headshear.execution.key_values import key_value_cache, next_logits
from headshear.execution.logits import require_finite, sample_rows
from headshear.execution.precision import generates_resident, generating, pick_dtype
from headshear.models import Model, Tokenizer, dimensions, kv_bytes_per_token
from headshear.models.costs import tensor_bytes
from headshear.system import Compute, InputError, Step, begin_step, track, warn
from headshear.system.capacity import block_bytes, total_memory
from headshear.system.devices import is_accelerator
from headshear.system.processes import gathered, own

# Sampling costs a step per token of length, so longer sequences are packed from several samples.
LONGEST_SAMPLE = 256
_CPU_KEY_VALUE_BYTES = 2**30
_PROSE = ("The history of", "In 19", "It was", "Posted on", "Abstract\n", "Last week,", "The city", "Chapter 1\n", "")
_NO_SAMPLING = "name a calibration text, and set calibration.sampled and calibration.mix_share (--mix-share) to 0"


@dataclass(frozen=True)
class Passage:
    """Given tokens, then sampled ones. It ends in place of one of `ends`, or after `most` tokens."""

    given: tuple[int, ...]
    temperature: float = 1.0
    ends: tuple[int, ...] = ()
    most: int | None = None
    # It also ends after one of these, once it has `least` sampled tokens.
    closers: tuple[int, ...] = ()
    least: int = 0


# The passages of one sample. If they run out, they start again.
Script = Sequence[Passage]


def _followed(script: Script) -> Generator[tuple[int, float], int, None]:
    """Yields each token of the sample with the temperature for the next, and is sent what was drawn after it."""
    for passage in itertools.cycle(script):
        for token in passage.given:
            drawn = yield token, passage.temperature
        for count in itertools.count(1):
            if (token := drawn) in passage.ends:
                break
            drawn = yield token, passage.temperature
            if count == passage.most or (count >= passage.least and token in passage.closers):
                break


def document_start(model: Model, tokenizer: Tokenizer) -> int:
    """The token after which the model has learned to start a document."""
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if start is None:
        raise InputError("The tokenizer has no BOS or EOS token to sample from. Give a calibration text instead.")
    # Chat models declare a turn marker as BOS, but learned most of their text after the document separator.
    vocabulary = dimensions(model).vocabulary
    if (separator := tokenizer.get_vocab().get("<|endoftext|>", vocabulary)) < vocabulary:
        start = separator
    if start >= vocabulary:
        raise InputError(
            f"Sampling starts from the token {tokenizer.convert_ids_to_tokens(start)!r} (id {start}), but the model "
            f"has {vocabulary} embeddings. Resize them, or {_NO_SAMPLING}."
        )
    return start


def prose_openers(tokenizer: Tokenizer) -> Sequence[str]:
    """The first words of documents. Left to itself, a chat model starts most in the middle of a conversation."""
    return _PROSE if is_chat_model(tokenizer) else [""]


def sampling_bytes(model: Model, device: torch.device) -> int:
    """The most that the KV cache takes while sampling. Each step reads every weight, so more weights want more rows."""
    if is_accelerator(device):
        return 9 * block_bytes(device) // 4
    return max(_CPU_KEY_VALUE_BYTES, min(tensor_bytes(model), total_memory(device) // 6))


def samples_at_once(model: Model, device: torch.device, dtype: torch.dtype, steps: int) -> int:
    return max(1, min(128, sampling_bytes(model, device) // (steps * kv_bytes_per_token(model, dtype))))


def sample_scripts(model: Model, scripts: Sequence[Script], steps: int, compute: Compute) -> Tensor:
    """Samples [scripts, steps + 1]. Given tokens are read a step at a time too, so that no row needs padding."""
    rows, dtype = len(scripts), pick_dtype(model, compute)
    batch = samples_at_once(model, model.device, dtype, steps)
    noise = torch.rand(rows, steps, generator=torch.Generator().manual_seed(compute.seed))
    writers = [_followed(script) for script in scripts]
    written = [[next(writer)] for writer in writers]
    parts = [slice(first, first + batch) for first in own(range(0, rows, batch))]
    if not generates_resident(model, dtype):
        warn(
            f"Sampling calibration text reads the whole streamed model {len(parts) * steps:,} times, which is slow. "
            f"To avoid it, {_NO_SAMPLING}."
        )
    begin_step(Step.SAMPLING)
    with generating(model, dtype):
        for part, step in track(list(itertools.product(parts, range(steps))), "Sampling calibration text"):
            if step == 0:
                key_values = key_value_cache(model, steps)
            latest = zip(*(row[-1] for row in written[part]), strict=True)
            tokens, temperatures = (torch.tensor(values, device=model.device)[:, None] for values in latest)
            probabilities = next_logits(model, key_values, input_ids=tokens).div_(temperatures).softmax(-1)
            require_finite(probabilities[:, 0], "The model's logits", dtype)
            drawn = sample_rows(probabilities, noise[part, step, None])[:, 0].tolist()
            for row, writer, token in zip(written[part], writers[part], drawn, strict=True):
                row.append(writer.send(token))
    return torch.tensor(gathered([[token for token, _ in row] for part in parts for row in written[part]]))


def sample_sequences(model: Model, tokenizer: Tokenizer, count: int, length: int, compute: Compute) -> Tensor:
    """Windows [count, length] of the model's own text, sampled at temperature 1 from the start of a document."""
    start, pieces = document_start(model, tokenizer), -(-length // LONGEST_SAMPLE)
    openings = [(start, *encode(tokenizer, words)) for words in prose_openers(tokenizer)]
    # A tokenizer may know tokens that the model has no embedding for.
    known = [[Passage(tokens)] for tokens in openings if max(tokens) < dimensions(model).vocabulary]
    sampled = sample_scripts(
        model, list(itertools.islice(itertools.cycle(known), count * pieces)), -(-length // pieces), compute
    )
    return sampled[:, 1:].reshape(count, -1)[:, :length].contiguous()
