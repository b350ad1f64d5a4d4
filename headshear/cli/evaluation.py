"""The commands that score a model: eval and compare."""

from typing import Annotated, Any

import typer

import headshear as hs
from headshear.api.flags import ReadingFlags, ScaleFlags, TaskFlags, TextFlags, flag
from headshear.cli.shared import BaselineFlags, ModelArgument, command


class _Eval(ScaleFlags, TaskFlags, TextFlags, ReadingFlags, BaselineFlags):
    tasks: Any = flag(
        "Separated by commas: perplexity, chat, recall, cost, position-loss, passkey, retrieval, markov, graph-walk, "
        "inspect, longbench, longbench-e, longbench-v2, LongBench's tasks and categories (trec, code), or any task of "
        "lm-eval. By default perplexity, and chat for a chat model.",
        metavar="LIST",
    )
    update_card: bool = flag("Add the scores to the card and results of the folder MODEL.", bool)
    settings: Any = flag("Set any option of one task. May be repeated.", dict, "TASK.OPTION=VALUE", "--set")


class _Compare(ScaleFlags, ReadingFlags):
    prompt: Any = flag("What to ask both models. May be repeated.", list, "TEXT")
    prompts: Any = flag("Or a file with a prompt on each line, or in each row. 60 are built in.", str, "FILE")
    column: Any = flag("The column that holds the prompt, if it has an unusual name.", str, "NAME")
    limit: Any = flag("Only the first prompts. All by default.", int)
    max_new_tokens: Any = flag("The longest answer. 192 by default.", int)


@command
def evaluate(flags: _Eval, model: ModelArgument) -> hs.Result:
    """Score a model. With --baseline, every score gets a paired interval, and the run a verdict."""
    return hs.score(model, **flags.given())


@command
def compare(
    flags: _Compare,
    model: ModelArgument,
    baseline: Annotated[
        str, typer.Argument(metavar="BASELINE", help="The model to compare with, usually the original.")
    ],
) -> hs.Result:
    """Show two models' answers side by side."""
    return hs.compare(model, baseline, **flags.given())
