"""The evaluation tasks by name."""

from typing import Any

from headshear.core.errors import InputError, suggest
from headshear.core.options import parse
from headshear.evaluate.perplexity import Perplexity
from headshear.evaluate.task import Task

TASKS: dict[str, type[Task]] = {
    "perplexity": Perplexity,
}


def tasks_from_names(names: list[str], flags: dict[str, Any]) -> list[Task]:
    """The tasks of `--tasks`. Each takes those of the given `flags` that it has an option for."""
    tasks, used = [], set()
    for name in dict.fromkeys(names):
        if name not in TASKS:
            raise InputError(f"tasks: {name!r} is unknown. {suggest(name, TASKS)}")
        options = {key: value for key, value in flags.items() if key in TASKS[name].model_fields}
        used |= options.keys()
        tasks.append(parse(TASKS[name], options))
    if unused := sorted(flags.keys() - used):
        raise InputError(f"--{unused[0].replace('_', '-')} means nothing to {', '.join(names)}. Leave it out.")
    return tasks
