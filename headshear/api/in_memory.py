"""The Python interface for models that are already in memory."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from headshear.calibration.calibrator import Calibrator
from headshear.calibration.options import Calibration
from headshear.checkpoints.origin import origin_of
from headshear.checkpoints.splitting import as_published
from headshear.compress.recovery.distillation import Recover
from headshear.data.sources import PYDOC
from headshear.data.turns import is_chat_model
from headshear.editors.base import Stage
from headshear.evaluate.task import Subject
from headshear.evaluate.tasks.perplexity import Perplexity
from headshear.formats.base import Format
from headshear.jobs.model_folder import write_records, write_sizes
from headshear.models import Model, Tokenizer, require_supported, snapshot
from headshear.recipes.applying import apply_recipe, check_format
from headshear.recipes.schema import RECIPE_VERSION, parse_recipe
from headshear.system import InputError, PathLike, keeping_warnings
from headshear.system.files.outputs import Output
from headshear.system.options import Compute, Precision, parse

# A file, a folder or a name; or the rows themselves, as a list of strings or a datasets.Dataset.
Text = PathLike | Iterable[Any]


def apply(
    model: Model,
    edits: Sequence[Stage],
    *,
    tokenizer: Tokenizer | None = None,
    calibration: Text | Calibration | None = None,
    recover: Recover | None = None,
    dtype: Precision = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    format: str | Format | None = None,
    template: PathLike | None = None,
    converter: PathLike | None = None,
    custom_code: bool | None = None,
) -> Model:
    """Apply `edits` in order, in place, and return the model. If one fails, the model is left as it was.

    Edits that measure the model need the `tokenizer`. `calibration` is a text or a `Calibration`.
    `dtype` is the precision of those measurements; the weights keep their own. The last four go with `Quantize`.
    """
    if not isinstance(edits, Sequence) or not all(isinstance(edit, Stage) for edit in edits):
        raise InputError(f"got {edits!r}, not a list of edits. Write, for example, [hs.TopN(n=32)].", "edits")
    if not isinstance(calibration, Calibration):
        calibration = parse(Calibration, {} if calibration is None else {"text": calibration}, "calibration")
    compute = parse(Compute, {"dtype": dtype, "batch_size": batch_size, "seed": seed})
    values = {"version": RECIPE_VERSION, "edits": list(edits), "calibration": calibration, "recover": recover}
    values |= {"dtype": dtype, "seed": seed, "format": format}
    values |= {"template": template, "converter": converter, "custom_code": custom_code}
    tokenizer = tokenizer and as_published(tokenizer)
    recipe = parse_recipe(values | {"evaluate": []}).for_model(model, is_chat_model(tokenizer))
    require_supported(model)
    check_format(model, recipe, tokenizer)
    apply_recipe(model, recipe, Calibrator(recipe.calibration, tokenizer, compute))
    return model


@contextmanager
@functools.wraps(apply, assigned=())
def edited(model: Model, edits: Sequence[Stage], **options: Any) -> Iterator[Model]:
    """As `apply`, but the edits are undone exactly when the block ends. Do not train, move or cast the model in it."""
    require_supported(model)
    undo = snapshot(model)
    try:
        yield apply(model, edits, **options)
    finally:
        undo()


def perplexity(
    model: Model,
    tokenizer: Tokenizer,
    text: Text = PYDOC,
    *,
    samples: int = 16,
    seq_len: int | None = None,
    column: str | None = None,
    bos: bool | None = None,
    dtype: Precision = "auto",
    batch_size: int | None = None,
) -> float:
    """Token perplexity on the first `samples` windows of a file, a folder, a Hub data set or a built-in text."""
    require_supported(model)
    task = parse(Perplexity, {"text": text, "samples": samples, "seq_len": seq_len, "column": column, "bos": bos})
    compute = parse(Compute, {"dtype": dtype, "batch_size": batch_size})
    return task.measure(Subject(model, as_published(tokenizer), compute)).scores[0].value


def save(model: Model, tokenizer: Tokenizer, folder: PathLike, *, overwrite: bool = False) -> None:
    """Write the model with its recipe, results, report and card. The folder appears whole or not at all."""
    require_supported(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"got a {type(tokenizer).__name__}. Pass the model's own, as `load` returns it.", "tokenizer")
    origin, tokenizer = origin_of(model), as_published(tokenizer)
    output = Output(Path(folder), "model", overwrite)
    output.check([origin.location] if origin else [])
    with keeping_warnings(apart=True), output.staged() as stage:
        write_records(stage, "save", write_sizes(model, tokenizer, stage))
