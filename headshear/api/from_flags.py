"""The recipe that a command's flags stand for."""

from typing import Any

from headshear.api.flags import CompressFlags, EditFlags, RecipeFlags, TaskFlags
from headshear.data.sources import PYDOC
from headshear.evaluate.registry import choose_tasks, default_tasks
from headshear.evaluate.task import Task
from headshear.evaluate.tasks.chat.task import Chat
from headshear.evaluate.tasks.perplexity import Perplexity
from headshear.evaluate.tasks.recall import Recall
from headshear.evaluate.tasks.text_task import TextTask
from headshear.system import InputError, parse

Values = dict[str, Any]


def _on_texts(flags: RecipeFlags, task: Task, window: Values | None) -> list[Task]:
    """The task with the flags that it shares with calibration. Perplexity always sees pydoc, as another domain."""
    given = {name: getattr(task, name) for name in task.model_fields_set}
    if isinstance(task, Chat) and not flags.given("calibration", "text"):
        return [parse(Chat, flags.given("column") | given, task.task)]
    if not isinstance(task, TextTask):
        return [task]
    if isinstance(task, Recall) and window:
        given = {"seq_len": window.get("context")} | given
    is_pydoc = flags.text is None or (isinstance(flags.text, str) and flags.text == PYDOC)
    texts = [PYDOC] if is_pydoc else [flags.text, *[PYDOC] * isinstance(task, Perplexity)]
    options = [{"text": text} | flags.given("seq_len", "column") | given for text in texts]
    return [parse(type(task), values, task.task) for values in options[: 1 if "text" in given else None]]


def _tasks(flags: RecipeFlags, edits: dict[str, Values]) -> list[Task]:
    own, settings = flags.given(*TaskFlags.model_fields), flags.settings or {}
    if flags.no_eval:
        for name in [*flags.given("tasks"), *own, *["settings"] * bool(settings)]:
            raise InputError("it chooses what to score, and `no_eval` scores nothing. Drop one of them.", name)
        return []
    window = edits.get("window")
    may_forget = bool(window or edits.get("top_n", {}).get("fast_decode"))
    wanted = default_tasks(own, settings) + ["recall"] * may_forget if flags.tasks is None else flags.tasks
    chosen = choose_tasks(wanted, own, settings)
    if flags.text is not None and not any(isinstance(task, TextTask) for task in chosen):
        raise InputError("none of the tasks reads a text. Add perplexity to --tasks, or leave it out.", "text")
    return [each for task in chosen for each in _on_texts(flags, task, window)]


def recipe_of(flags: RecipeFlags, edits: dict[str, Values]) -> Values:
    """`edits` holds the options of each edit, by its type."""
    if flags.mix_share is not None and flags.calibration is None:
        raise InputError("it adds to a text of your own. Name one with --calibration, or drop it.", "mix_share")
    return flags.section("recipe") | {
        "calibration": flags.section("calibration"),
        "edits": [{"type": name} | options for name, options in edits.items()],
        "recover": flags.section("recover") if flags.recover_steps else None,
        "evaluate": _tasks(flags, edits),
    }


def compress_recipe(flags: CompressFlags) -> Values:
    """A budget in bytes, or for the KV cache, alone removes no parameters."""
    low_rank, window, quantize = map(flags.section, ("low_rank", "window", "quantize"))
    quantize |= flags.given("context") if quantize else {}
    if window.keys() == {"context"} and not quantize:
        raise InputError("it is the length at which memory is counted. Add --memory or --remove-cache.", "context")
    window = {} if window.keys() == {"context"} else window
    if window:
        low_rank = {} if low_rank.keys() == {"stock"} else low_rank
        # Its sequences are long, so a count that suits other edits would be far too many.
        window |= {"stock": flags.stock} | ({} if low_rank or quantize else flags.given("samples"))
    edits = {"low_rank": low_rank, "window": window, "quantize": quantize}
    return recipe_of(flags, {name: options for name, options in edits.items() if options} or {"low_rank": {}})


def _numbers(value: Any, flag: str) -> Any:
    """A number or a list of them, as it is typed: 0.9 or 1,0.9,0.8."""
    if not isinstance(value, str):
        return value
    try:
        numbers = [float(part) for part in value.split(",")]
    except ValueError:
        raise InputError(
            f"got {value[:80]!r}, not numbers. Write 0.9, or one for each pair: 1,0.9,0.8.", flag
        ) from None
    return numbers if numbers[1:] else numbers[0]


def edit_recipe(flags: EditFlags) -> Values:
    """Low rank comes first, so that it is fitted to the unedited model."""
    edits = {name: options for name in ("low_rank", "rope", "top_n") if (options := flags.section(name))}
    if not edits:
        raise InputError("No edit was chosen. Give `low_rank`, `rope_gain`, `rope_angle`, `top_n` or `top_p`.")
    for option in edits.get("rope", {}).keys() & {"gain", "angle"}:
        edits["rope"][option] = _numbers(edits["rope"][option], f"rope_{option}")
    return recipe_of(flags, edits)
