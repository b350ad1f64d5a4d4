"""The eval command."""

from typing import TYPE_CHECKING, Annotated

import typer

from headshear.cli.shared import (
    BaselineFlag,
    ColumnFlag,
    ModelArgument,
    ModelFlags,
    SamplesFlag,
    SeqLenFlag,
    TextFlag,
    command,
    given,
)

if TYPE_CHECKING:
    from headshear.recipes.outcome import Outcome


@command
def evaluate(
    flags: ModelFlags,
    model: ModelArgument,
    baseline: BaselineFlag = None,
    tasks: Annotated[str, typer.Option(help="Tasks, separated by commas.")] = "perplexity",
    text: TextFlag = None,
    samples: SamplesFlag = None,
    seq_len: SeqLenFlag = None,
    column: ColumnFlag = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="TASK.OPTION=VALUE", help="Set any option of one task. May be repeated."),
    ] = None,
) -> "Outcome":
    """Score a model. With --baseline, every score gets a paired interval, and perplexity adds the KL divergence."""
    from headshear.evaluate.registry import tasks_from_names
    from headshear.recipes.comparison import evaluate_checkpoint
    from headshear.recipes.reading import parse_overrides

    options = given(text=text, samples=samples, seq_len=seq_len, column=column)
    chosen = tasks_from_names([name.strip() for name in tasks.split(",")], options, parse_overrides(settings or []))
    return evaluate_checkpoint(model, chosen, flags.job(), flags.compute(), baseline, flags.revision)
