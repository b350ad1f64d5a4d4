"""The model card of an output folder: Hub metadata, what was done, what it saved and cost, and how to load it."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData, metadata_save
from jinja2 import Environment, PackageLoader, StrictUndefined

from headshear.checkpoints.base_card import TAG
from headshear.checkpoints.side_files import CARD, LICENCE, files_of
from headshear.editors import EDITS
from headshear.formats.base import Place
from headshear.formats.registry import DEFAULT_FORMAT
from headshear.formats.type_maps import found_types, type_counts
from headshear.models.changes.settings import settings_in
from headshear.publishing.card_base import steps_of
from headshear.publishing.card_files import files_section, format_of, sizes_of
from headshear.publishing.public_record import public_record, public_sizes
from headshear.reports.ablation import ablation_tables
from headshear.reports.answers import featured_answers
from headshear.reports.blocks import Cell, Table
from headshear.reports.markdown import escape, fenced, table_to_markdown
from headshear.reports.summaries import savings_table, score_blocks
from headshear.reports.verdict import score_label, score_name_parts, verdict_blocks, verdict_of
from headshear.system import VERSION, shown_size
from headshear.system.files.ownership import own_results
from headshear.system.files.yaml_files import to_yaml

# Stands in the loading snippet until the folder is published.
PLACEHOLDER = "path/to/this/folder"
ANY_GGUF = "*.gguf"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _effect(step: str) -> str | None:
    if step == "recover":
        return "Distillation from the original, after the edits"
    return EDITS[step].effect if step in EDITS else None


def _steps_table(steps: list[dict[str, Any]]) -> Table:
    rows: list[list[Cell]] = [
        [
            step["type"],
            _effect(step["type"]),
            ", ".join(f"{key}: {_setting(value)}" for key, value in step.items() if key != "type"),
        ]
        for step in steps
    ]
    return Table("Edits", ["Step", "Effect", "Settings"], rows)


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-.") or "text"


def _eval_result(name: str, score: dict[str, Any]) -> EvalResult:
    """Score names read like "perplexity (wiki.test.raw)": a metric, then what it was measured on."""
    metric, dataset = score_name_parts(" ".join(score_label(name, score).split()))
    dataset = dataset or metric
    return EvalResult(
        task_type="text-generation",
        dataset_type=_slug(dataset),
        dataset_name=dataset,
        metric_type=_slug(metric).lower(),
        metric_name=f"{metric}, n={score['n']}",
        metric_value=float(score["value"]),
    )


def _render(template: str, **values: Any) -> str:
    # Markdown has no automatic escaping: the templates pass every text of a user's through `text` or `code`.
    environment = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": escape, "code": fenced, "table": table_to_markdown, "percent": "{:.1%}".format}
    environment.filters["megabytes"] = shown_size
    return environment.get_template(template).render(**values).strip()


def _name(record: dict[str, Any]) -> str:
    return record["model"]["name"] if record["model"] else "A model"


def card_metadata(record: dict[str, Any], tags: list[str], **fields: Any) -> ModelCardData:
    results = [_eval_result(*item) for item in record.get("scores", {}).items() if item[1]["headline"]]
    return ModelCardData(
        **fields,
        pipeline_tag="text-generation",
        tags=[TAG, *tags],
        model_name=f"{_slug(_name(record).rpartition('/')[2])}-{TAG}" if results else None,
        eval_results=results or None,
    )


def scored_sections(record: dict[str, Any]) -> dict[str, str]:
    """By title, the text of the sections that a later evaluation replaces. `record` is a public one."""
    scores = record.get("scores", {})
    tables = score_blocks({name: score for name, score in scores.items() if score["headline"]} or scores)
    featured = [featured_answers(task) for task in record["tasks"] if task.get("answers")]
    verdict = ("> " * (text.kind == "warning") + escape(text.text) for text in verdict_blocks(verdict_of(record)))
    return {
        "Verdict": "\n\n".join(verdict),
        "Scores": _render("card_scores.md", warnings=record["warnings"], tables=tables, featured=featured),
    }


def _own_values(folder: Path, record: dict[str, Any]) -> tuple[str, list[str], dict[str, Any]]:
    """The card's template, its tags, and what only that template needs."""
    if "recipe" not in record:
        return "card_dense.md", ["dense"], {"notes": record["notes"]}
    recipe = record["recipe"]
    limits = [limit for setting in settings_in(record["plan"]) for limit in setting.limits_of(record["plan"])]
    limits += [limit for found in record["findings"] for limit in found.get("limits", [])]
    values = {"steps": _steps_table(steps_of(recipe)), "limits": dict.fromkeys(limits), "recipe": to_yaml(recipe)}
    values["ablation"] = ablation_tables(record)
    tags = [edit["type"].replace("_", "-") for edit in recipe["edits"]]
    if not (types := found_types(record["findings"])):
        return "card_edited.md", tags, values
    name, kind = recipe.get("format", DEFAULT_FORMAT), format_of(record)
    names = [path.name for path in folder.iterdir()]
    sizes = public_sizes(sizes_of(record, names), record["model"])
    files = files_section(record, sizes, Place(PLACEHOLDER, names))
    values |= {"format": name, "types": type_counts(types), "files": files, "is_one_folder": sizes[0]["file"] == "."}
    return "card_quantized.md", [*tags, name], values | {"library": kind and kind.library}


def with_metadata(body: str, metadata: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, CARD)).write_text(body, encoding="utf-8")
        metadata_save(path, metadata)
        return path.read_text(encoding="utf-8")


def card_text(folder: Path, results: dict[str, Any]) -> str:
    """The card of the model in `folder`. It sees only the public part of `results`, so any upload of it is safe."""
    record = public_record(results)
    template, tags, values = _own_values(folder, record)
    base = record.get("base") or {"edited": False, "metadata": {}}
    metadata = card_metadata(
        record,
        [*tags, *["conversational"] * record.get("chat", False)],
        **base["metadata"],
        library_name=values.get("library", "transformers"),
        base_model_relation="quantized" if "format" in values and "base_model" in base["metadata"] else None,
    )
    licence = base["metadata"].get("license_name") or base["metadata"].get("license") or []
    body = _render(
        template,
        record=record,
        base=base,
        earlier_steps=_steps_table(base.get("steps", [])),
        name=_name(record),
        chat=record.get("chat", False),
        scored=scored_sections(record),
        licence=licence if isinstance(licence, str) else ", ".join(licence),
        licence_files=files_of(folder, LICENCE),
        placeholder=PLACEHOLDER,
        version=VERSION,
        size=savings_table(record["savings"]),
        **values,
    )
    return with_metadata(f"\n{body}\n", metadata.to_dict())


def write_card(folder: Path, results: dict[str, Any]) -> None:
    (folder / CARD).write_text(card_text(folder, results), encoding="utf-8")


def has_safe_card(folder: Path) -> bool:
    """False where the card was made from the whole results, as it was before they set their public part apart."""
    return "savings" not in (results := own_results(folder)) or "public_warnings" in results


def card_for_repository(card: str, repo_id: str, revision: str | None, gguf: str | None) -> str:
    """The card, with its snippet loading from the repository. The rest stays as its owner left it."""
    line = f'name = "{PLACEHOLDER}"'
    folder, flag = repo_id.rpartition("/")[2], f" --revision {revision}" if revision else ""
    download = f"hf download {repo_id}{flag} --local-dir {folder}"
    card = card.replace(f"{PLACEHOLDER}/{ANY_GGUF}", f"{PLACEHOLDER}/{gguf or ANY_GGUF}")
    card = re.sub(rf"^(.*){PLACEHOLDER}(/.+\.gguf.*)$", rf"{download}\n\g<1>{folder}\2", card, flags=re.MULTILINE)
    card = card.replace(f"vllm serve {PLACEHOLDER}", f"vllm serve {repo_id}{flag}")
    if line in card and revision:
        card = card.replace("from_pretrained(name", f"from_pretrained(name, revision={json.dumps(revision)}")
    return card.replace(line, f"name = {json.dumps(repo_id)}")
