"""One function for each command. `options` are the command's flags with underscores, and have the same defaults.

A model is a live one, a folder or a Hub name. A live one is left as it was, and may need its `tokenizer`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from headshear.api.flags import AblationFlags, CompressFlags, EditFlags
from headshear.api.from_flags import compress_recipe, edit_recipe
from headshear.api.requests import ModelLike, RecipeLike, Request, keeps_warnings
from headshear.evaluate.heads.inspection import Inspection
from headshear.evaluate.registry import choose_tasks, default_tasks
from headshear.evaluate.task import Task
from headshear.evaluate.tasks.chat.task import Chat
from headshear.jobs.card_scores import add_scores, card_baseline, card_folder
from headshear.jobs.export import export_model
from headshear.jobs.preflight import default_chat_task
from headshear.jobs.presenting import with_answers, with_findings
from headshear.jobs.probing import run_probe
from headshear.jobs.run import run_recipe
from headshear.jobs.score import score_model
from headshear.jobs.set_size.options import SetSize
from headshear.jobs.set_size.run import find_set_size
from headshear.jobs.sweeps.run import run_sweep
from headshear.models import Tokenizer
from headshear.recipes.schema import parse_recipe
from headshear.reports.result import Result
from headshear.system import InputError, parse
from headshear.system.processes import writes_output

Tasks = str | Sequence[str | Mapping[str, Any] | Task]
Settings = Mapping[str, Any] | None


@keeps_warnings
def compress_model(model: ModelLike, *, tokenizer: Tokenizer | None = None, **options: Any) -> Result:
    """The `compress` command: calibrate, compress, save to `output`, reload, and compare with the original."""
    request = Request.of(options, tokenizer)
    flags = parse(CompressFlags, request.own)
    values, job = request.recipe(compress_recipe(flags), model, None)
    may_chat = flags.tasks is None and not flags.no_eval
    return run_recipe(parse_recipe(values), job, "compress", may_chat, compare=flags.compare_llama_cpp)


@keeps_warnings
def edit_model(model: ModelLike, *, tokenizer: Tokenizer | None = None, **options: Any) -> Result:
    """The `edit` command: low rank, RoPE bands and top-N, saved to `output` and compared with the original."""
    request = Request.of(options, tokenizer)
    flags = parse(EditFlags, request.own)
    values, job = request.recipe(edit_recipe(flags), model, None)
    return run_recipe(parse_recipe(values), job, "edit", flags.tasks is None and not flags.no_eval, flags.ablate)


@keeps_warnings
def run(
    recipe: RecipeLike,
    model: ModelLike | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    overrides: Settings = None,
    no_eval: bool = False,
    ablate: bool = False,
    **options: Any,
) -> Result:
    """Edit, save to `output`, reload, and compare with the original.

    `recipe` is a file, a shipped name, a mapping or a list of edits. `overrides` set its dotted keys.
    `ablate` also scores each edit alone, and the stack without it.
    """
    values, job = Request.of(options, tokenizer).without_own().recipe(recipe, model, overrides)
    ablate = parse(AblationFlags, {"ablate": ablate}).ablate
    return run_recipe(parse_recipe(values | ({"evaluate": []} if no_eval else {})), job, ablate=ablate)


@keeps_warnings
def sweep(
    recipe: RecipeLike,
    model: ModelLike | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    overrides: Settings = None,
    **options: Any,
) -> Result:
    """Try the grid in a recipe's `sweep` section, and write its report to `output`. Call it again to resume."""
    request = Request.of(options, tokenizer).without_own()
    return run_sweep(*request.recipe(recipe, model, overrides), request.fixed(model, overrides))


@keeps_warnings
def score(
    model: ModelLike,
    tasks: Tasks | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    baseline: ModelLike | None = None,
    settings: Settings = None,
    update_card: bool = False,
    **options: Any,
) -> Result:
    """The `eval` command. `tasks` holds names, a recipe's `evaluate` entries or `Task` objects.

    By default they are perplexity and, for a chat model, chat. `update_card` adds the scores to the folder's card.
    Options such as `text` go to each task that has them, and `settings` ("TASK.OPTION") to one that was named.
    """
    (request, job), settings = Request.of(options, tokenizer).reading(), dict(settings or {})
    chosen = choose_tasks(default_tasks(request.own, settings) if tasks is None else tasks, request.own, settings)
    source, other = request.model(model), request.baseline(baseline)
    if folder := card_folder(source) if update_card else None:
        other = card_baseline(folder, other, job.ignored)
    if other is not None:
        source, other = source.paired_with(other, job), other.paired_with(source, job)
    if tasks is None:
        chosen += default_chat_task([source, *filter(None, [other])], chosen, job, request.compute)
    result = score_model(source, chosen, job, request.compute, other)
    if folder and writes_output() and not job.dry_run:
        add_scores(folder, result)
    return result


@keeps_warnings
def compare(
    model: ModelLike,
    baseline: ModelLike,
    prompt: str | Sequence[str] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    **options: Any,
) -> Result:
    """Both models' greedy answers to `prompt`, which may be a list, to the file `prompts`, or to the built-in set."""
    request, job = Request.of(options, tokenizer).reading()
    if prompt is not None and "prompts" in request.own:
        raise InputError("it cannot be combined with --prompts. Give one of them.", "prompt")
    typed = [prompt] if isinstance(prompt, str) else list(prompt or [])
    if prompt is not None and not (typed and all(isinstance(text, str) and text.strip() for text in typed)):
        raise InputError(f"got {prompt!r}, but each must be some text. Write one, or leave it out.", "prompt")
    # As rows, so that a prompt which is also a file's name stays a prompt.
    chat = parse(Chat, request.own | ({"prompts": [{"prompt": text} for text in typed]} if typed else {}))
    source, other = request.model(model), request.other_model(baseline)
    return score_model(source, [chat], job, request.compute, other, "compare", with_answers)


@keeps_warnings
def inspect(
    model: ModelLike, *, tokenizer: Tokenizer | None = None, baseline: ModelLike | None = None, **options: Any
) -> Result:
    """Measure every head: slash patterns, ranks, RoPE bands, induction and the geometry of top-N sets."""
    request = Request.of(options, tokenizer, streams=False)
    inspection, source, other = parse(Inspection, request.own), request.model(model), request.baseline(baseline)
    return score_model(source, [inspection], request.job, request.compute, other, "inspect", with_findings)


@keeps_warnings
def probe(
    name: str,
    model: ModelLike | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    baseline: ModelLike | None = None,
    settings: Settings = None,
    **options: Any,
) -> Result:
    """Test in-context learning on sequences whose right answers are known. A reference run takes no model."""
    request = Request.of(options, tokenizer, streams=False)
    own, unused = request.own | dict(settings or {}), {"--baseline": baseline, "--revision": request.shared.revision}
    models = None if model is None else lambda: (request.model(model), request.baseline(baseline))
    return run_probe(name, models, own, request.job, request.compute, unused)


@keeps_warnings
def set_size(model: ModelLike, *, tokenizer: Tokenizer | None = None, **options: Any) -> Result:
    """Find the smallest top-N within a loss tolerance."""
    request = Request.of(options, tokenizer, streams=False)
    study = parse(SetSize, request.own)
    return find_set_size(request.model(model), study, request.job, request.compute)


@keeps_warnings
def export(model: ModelLike, *, tokenizer: Tokenizer | None = None, format: str = "dense", **options: Any) -> Result:
    """Write to `output` a copy for runtimes that run no custom code."""
    request = Request.of({"device": "cpu"} | options, tokenizer, streams=False).without_own()
    return export_model(request.model(model), request.job, format)
