"""Savings against accuracy: a model and its edited copies, on perplexity and on real LongBench rows.

python -m benchmarks.quality.longbench_run "power rule=FOLDER" "default method=FOLDER"

Predictions are cached, so a second run, or one with a higher --limit, makes only those that it lacks.
"""

import argparse
import json
from pathlib import Path

from headshear.evaluate.evaluation import evaluate
from headshear.evaluate.tasks.longbench.task import LongBench
from headshear.evaluate.tasks.perplexity import Perplexity
from headshear.jobs.job import Job
from headshear.jobs.models import find_model
from headshear.reports.blocks import Chart, Series
from headshear.reports.figures import to_svg
from headshear.system.options import Compute

from benchmarks.harness import EVALUATION, data, report

ORIGINAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# All six categories. Most tasks with long answers are left out, for time.
TASKS = "multifieldqa_en,hotpotqa,2wikimqa,musique,multi_news,trec,triviaqa,passage_count,passage_retrieval_en,code"
OVERALL = "longbench/overall"


def measure(name, tasks, baseline=None):
    return evaluate(tasks, find_model(name).load(Job(), Compute()), baseline)


def saving(folder):
    savings = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))["savings"]
    return {"qk": savings["parts"]["qk"]["share_removed"], "model": savings["parameters"]["share_removed"]}


def point(label, row):
    score = row["scores"][OVERALL]
    low, high = score["interval"]
    perplexity = next(value["value"] for name, value in row["scores"].items() if name.startswith("perplexity"))
    note = f"perplexity {perplexity:.1f}"
    return Series(label, [100 * row["saving"]["qk"]], [score["value"]], [low], [high], "points", [note])


def figure(rows):
    label = f"LongBench overall ({rows['unedited']['scores'][OVERALL]['n']} rows, 95% interval)"
    series = [point(name, row) for name, row in rows.items()]
    return to_svg(Chart("Savings against accuracy", "Q/K parameters removed (%)", label, series, from_zero=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edited", nargs="*", metavar="LABEL=FOLDER")
    parser.add_argument("--original", default=ORIGINAL)
    parser.add_argument("--tasks", default=TASKS)
    parser.add_argument("--limit", type=int, default=13, help="rows of each task")
    parser.add_argument("--max-length", type=int, default=1536)
    parser.add_argument("--figure", type=Path, default="savings-vs-accuracy.svg")
    options = parser.parse_args()
    folders = dict(argument.split("=", 1) for argument in options.edited)
    savings = {label: saving(folder) for label, folder in folders.items()}
    tasks = [
        LongBench(
            tasks=options.tasks.split(","),
            longbench_data=data("longbench"),
            limit=options.limit,
            max_length=options.max_length,
        ),
        Perplexity(text=data(EVALUATION[0]), samples=8, seq_len=1024),
    ]
    baseline = measure(options.original, tasks)
    rows = {"unedited": {"saving": {"qk": 0.0, "model": 0.0}, **baseline.results()}}
    for label, folder in folders.items():
        rows[label] = {"saving": savings[label], **measure(folder, tasks, baseline).results()}
    options.figure.parent.mkdir(parents=True, exist_ok=True)
    options.figure.write_text(figure(rows), encoding="utf-8")
    report(rows, {})


if __name__ == "__main__":
    main()
