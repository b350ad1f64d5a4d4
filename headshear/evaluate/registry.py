"""The evaluation tasks by name."""

from typing import Any

from headshear.core.errors import InputError, suggest
from headshear.core.options import parse
from headshear.evaluate.perplexity import Perplexity
from headshear.evaluate.task import Task

TASKS: dict[str, type[Task]] = {
    "perplexity": Perplexity,
}


def _settings_by_task(settings: dict[str, Any], chosen: list[str]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        task, _, option = key.partition(".")
        if not option or option == "task":
            raise InputError(f"--set {key}: write TASK.OPTION=VALUE, as in perplexity.samples=8.")
        if task not in chosen:
            raise InputError(f"--set {key}: {task!r} is not among the tasks to run. {suggest(task, chosen)}")
        grouped.setdefault(task, {})[option.replace("-", "_")] = value
    return grouped


def tasks_from_names(names: list[str], flags: dict[str, Any], settings: dict[str, Any] | None = None) -> list[Task]:
    """The tasks of `--tasks`. Each takes the `flags` that it has an option for, then its own "TASK.OPTION" settings."""
    tasks, used = [], set()
    own = _settings_by_task(settings or {}, names)
    for name in dict.fromkeys(names):
        if name not in TASKS:
            raise InputError(f"tasks: {name!r} is unknown. {suggest(name, TASKS)}")
        options = {key: value for key, value in flags.items() if key in TASKS[name].model_fields}
        used |= options.keys()
        tasks.append(parse(TASKS[name], options | own.get(name, {}), name))
    if unused := sorted(flags.keys() - used):
        raise InputError(f"--{unused[0].replace('_', '-')} means nothing to {', '.join(names)}. Leave it out.")
    return tasks
