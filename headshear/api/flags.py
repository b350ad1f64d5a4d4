"""The options that commands take, each declared once: the command line's flags and Python's keywords are made of it.

Nothing here imports torch, so that --help is quick.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from headshear.system.options import Count, Location, Options, Precision, Seed


@dataclass(frozen=True)
class Flag:
    help: str
    # What the command line reads: str, int, float, bool, `list` for one that may be repeated, or `dict` for KEY=VALUE.
    kind: type
    metavar: str | None
    # Its spellings, where they are not its name with dashes.
    names: tuple[str, ...]
    panel: str | None
    # The option that it sets, as SECTION.OPTION. That one's model checks the value.
    key: str | None


def flag(
    help: str,
    kind: type = str,
    metavar: str | None = None,
    *names: str,
    panel: str | None = None,
    key: str | None = None,
    **field: Any,
) -> Any:
    """A field that is None unless it is given, or False for a switch."""
    found: Any = Field(default=field.get("default", False if kind is bool else None))
    found.metadata.append(Flag(help, kind, metavar, names, panel, key))
    return found


class Flags(Options):
    @classmethod
    def declared(cls) -> dict[str, Flag]:
        return {
            name: next(m for m in field.metadata if isinstance(m, Flag)) for name, field in cls.model_fields.items()
        }

    def given(self, *names: str) -> dict[str, Any]:
        """The values of those that were set, among these or among all."""
        values = {name: getattr(self, name) for name in names or type(self).model_fields}
        return {name: value for name, value in values.items() if value is not type(self).model_fields[name].default}

    def section(self, name: str) -> dict[str, Any]:
        """The options that were given for that part of a recipe."""
        keys = {flag: str(self.declared()[flag].key).partition(".") for flag in self.given()}
        return {option: getattr(self, flag) for flag, (owner, _, option) in keys.items() if owner == name}


def shared(help: str, kind: type = str, metavar: str | None = None, *names: str, **field: Any) -> Any:
    return flag(help, kind, metavar, *names, panel="Shared options", **field)


class OutputFlags(Flags):
    output: Location | None = flag("The folder to write.", str, "DIR", "--output", "-o")
    overwrite: bool = shared("Replace an earlier output, once the new one is whole.", bool)
    dry_run: bool = shared("Check the request, and load no weights.", bool)
    revision: str | None = shared("A branch, tag or commit of a Hub model.")
    trust_remote_code: bool = shared("Let tokenizer or task code run.", bool)


class ModelFlags(OutputFlags):
    device: str = shared("auto, cpu, cuda, cuda:N or mps.", default="auto")
    dtype: Precision | None = shared("Precision: auto (the default), float32, bfloat16 or float16.")
    batch_size: Count | None = shared("Sequences or rows in a batch. Chosen for the device by default.", int)
    seed: Seed | None = shared("Seed of everything random. 0 by default.", int)
    ignore_adapter: bool = shared("Use the weights without the adapter beside them.", bool)
    ignore_model_code: bool = shared("Use transformers' class in place of the model's own.", bool)


class ScaleFlags(ModelFlags):
    """For the commands that can stream a model, split it over GPUs, or share their work among processes."""

    stream: bool | None = shared(
        "Hold one layer at a time. By default only if need be.", bool, None, "--stream/--no-stream", default=None
    )
    device_map: str | None = shared("Split the model over GPUs: auto, balanced or sequential.")


class ReadingFlags(Flags):
    converter: Location | None = flag("llama.cpp's checkout, for a GGUF file of another architecture.", str, "PATH")
    template: Location | None = flag("Or the baseline's F16 GGUF from that converter.", str, "FILE")


class TextFlags(Flags):
    text: Any = flag("A file, a folder, a Hub data set, or wikitext2, c4 or pydoc (the default).", str, "TEXT")
    samples: Any = flag("Windows of text to use. 16 for perplexity by default.", int)
    seq_len: Any = flag("Tokens in a window. 1,024 by default.", int)
    column: Any = flag("The column that holds the text, if it has an unusual name.", str, "NAME")


def _scores(help: str, kind: type = str, metavar: str | None = None, *names: str) -> Any:
    return flag(help, kind, metavar, *names, panel="Scores")


class TaskFlags(Flags):
    """Each goes to every task that has an option of its name."""

    prompts: Any = _scores("For chat: a prompt on each line, or in each row. 60 are built in.", str, "FILE")
    limit: Any = _scores("Only the first prompts or rows of each task. All by default.", int)
    max_length: Any = _scores("Tokens of a benchmark's prompt to keep.", int)
    longbench_data: Any = _scores("A folder or zip of LongBench's files, in place of the Hub's.", str, "PATH")
    code_metric: Any = _scores("LongBench's code similarity: difflib (the default) or levenshtein.")
    include_path: Any = _scores("A folder of lm-eval task files.", str, "DIR")
    num_fewshot: Any = _scores("Examples in the prompts of lm-eval's tasks.", int)


def _in(panel: str, section: str) -> Any:
    def declare(option: str, help: str, kind: type = str, metavar: str | None = None) -> Any:
        return flag(help, kind, metavar, panel=panel, key=option if "." in option else f"{section}.{option}")

    return declare


_text, _bytes = _in("Calibration", "calibration"), _in("A budget in bytes", "quantize")
_parameters = _in("Or in parameters (by default, half of Q and K)", "low_rank")
_cache = _in("Or in KV cache", "window")


class RecipeFlags(TaskFlags):
    """What the commands that build a recipe have in common."""

    calibration: Any = _text("text", "A text of your own. By default the model writes one.", str, "TEXT")
    mix_share: Any = _text("mix_share", "Share of the model's own mix beside your text. 0.2 by default.", float)
    samples: Any = _text(
        "samples", "Sequences: 32 by default, or more for a wide model; fewer for qk or the KV cache.", int
    )
    seq_len: Any = _text("seq_len", "Tokens in a sequence, for scoring too. 1,024 by default.", int)
    column: Any = _text("column", "The text's column, if it has an unusual name.", str, "NAME")
    recover_steps: Any = _text("recover.steps", "Steps of distillation from the original, after the edits.", int)
    tasks: Any = _scores("As for eval. By default perplexity, and chat for a chat model.", str, "LIST")
    text: Any = _scores("A text for perplexity, beside pydoc.", str, "TEXT")
    settings: dict[str, Any] | None = _scores("Set a task's option, as in chat.limit=8.", dict, "KEY=VALUE", "--set")
    no_eval: bool = _scores("Save and reload, but score nothing.", bool)


class Budgets(Flags):
    size: Any = _bytes(
        "size", "The largest weight file, such as 92MB or Q4_K_M. Several give a file each.", str, "LIST"
    )
    bits: Any = _bytes("bits", "Or the mean bits a weight, scales included.", str, "F[,F]")
    memory: Any = _bytes("memory", "Or the memory to run in at --context, such as 8GB.", str, "SIZE")
    max_kl: Any = _bytes("max_kl", "Or the largest KL divergence from the original, such as 0.02.", float)
    prefer: Any = _bytes("prefer", "quality (the default), or speed of decoding.", str, "NAME")
    format: Any = _bytes("recipe.format", "gguf (the default), mlx or compressed-tensors.", str, "NAME")
    types: Any = _bytes("types", "Allow only these block types, as in IQ4_NL,Q8_0.", str, "LIST")
    prune: bool = _bytes("narrow", "Let the size also remove MLP neurons.", bool)
    converter: Any = _bytes("recipe.converter", "llama.cpp's checkout, for any model that it converts.", str, "PATH")
    template: Any = _bytes("recipe.template", "Or the model's F16 GGUF from that converter.", str, "FILE")
    custom_code: bool = _bytes("recipe.custom_code", "Let compressed-tensors hold other edits too.", bool)
    targets: Any = _parameters("targets", "qk (the default), q, k, attention or all.", str, "NAME")
    method: Any = _parameters("method", "fisher (the default), power, whitened or svd.", str, "NAME")
    remove: Any = _parameters("remove", "Share of the targets to remove. 0.5 by default.", float)
    remove_total: Any = _parameters("remove_total", "Or the share of the whole model.", float)
    max_ppl_increase: Any = _parameters("max_ppl_increase", "Or the most that raises perplexity by this share.", float)
    threshold: Any = _parameters("threshold", "For --method power: the share of power kept. 0.92 by default.", float)
    rank_limit: Any = _parameters("rank_limit", "For --method power: cut only heads of lower rank than this.", int)
    stock: bool = _parameters("stock", "Need no custom code: only prune the MLPs, or slide whole layers.", bool)
    remove_cache: Any = _cache("remove", "Share of the 16-bit KV cache to remove.", float)
    context: Any = _cache("context", "The length at which it and --memory are counted. 4,096 by default.", int)
    cache_bits: Any = _cache("cache_bits", "8 also stores the KV cache in 8 bits. 16 by default.", int)


class CompressFlags(RecipeFlags, Budgets):
    compare_llama_cpp: bool = _scores("Also make and score llama.cpp's own files of the nearest sizes.", bool)


class AblationFlags(Flags):
    ablate: bool = _scores("Also score each edit alone, and the stack without it.", bool)


_low_rank, _rope, _top = _in("Low rank", "low_rank"), _in("RoPE bands", "rope"), _in("Top-N attention", "top_n")


class Editors(Flags):
    low_rank: Any = _low_rank("remove", "Share of the targets' parameters to remove, such as 0.5.", float)
    rank: Any = _low_rank("rank", "Or the rank of every factor. With --method power, of every head.", int)
    targets: Any = _low_rank("targets", "qk (the default), q, k, attention or all.", str, "NAME")
    method: Any = _low_rank("method", "fisher (the default), power, whitened or svd.", str, "NAME")
    threshold: Any = _low_rank("threshold", "For --method power: the share of power kept. 0.92 by default.", float)
    rope_band: Any = _rope("band", "high, medium, low, or pairs such as 22-31. All by default.", str, "BAND")
    rope_gain: Any = _rope("gain", "Scales the pairs' share of the logit. One value, or one for each.", str, "F[,F]")
    rope_angle: Any = _rope("angle", "Scales their frequencies. One value, or one for each.", str, "F[,F]")
    top_n: Any = _top("n", "Keys that each query keeps.", int)
    top_p: Any = _top("mass", "Keep only as many as hold this share of its attention.", float)
    ranking: Any = _top("ranking", "attention (the default), contribution, random or positional.", str, "NAME")
    renormalize: bool = _top("renormalize", "Rescale the kept weights to sum to 1.", bool)
    mean_value: bool = _top("mean_value", "Or give the dropped attention to the mean value.", bool)
    fast_decode: bool = _top("fast_decode", "Read prompts densely, and decode from only N keys.", bool)


class EditFlags(AblationFlags, RecipeFlags, Editors):
    pass
