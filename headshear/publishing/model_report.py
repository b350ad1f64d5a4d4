"""The report of a model that was written, from the data of its results.json."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headshear.formats.base import Place
from headshear.formats.registry import DEFAULT_FORMAT
from headshear.formats.type_maps import found_types, type_blocks
from headshear.publishing.card_files import format_of
from headshear.reports.ablation import ablation_tables, trade_off_blocks
from headshear.reports.blocks import Block, Report, Section, Table, Text
from headshear.reports.plan_charts import layer_charts, window_blocks
from headshear.reports.sizes import recommended, size_blocks
from headshear.reports.summaries import savings_table, score_blocks, score_highlights, worst_tokens_table
from headshear.reports.verdict import KL, score_name_parts, verdict_blocks
from headshear.system import shown_size
from headshear.system.files.yaml_files import to_yaml


def _findings_table(findings: list[dict[str, Any]]) -> list[Table]:
    rows = [
        [found["type"], name.replace("_", " "), value]
        for found in findings
        for name, value in found.items()
        if name != "type" and isinstance(value, (str, int, float))
    ]
    return [Table("Found on the way", ["Step", "Finding", "Value"], rows)] if rows else []


def _predicted_table(record: dict[str, Any]) -> list[Table]:
    """The divergence that the types were chosen by, beside each that was measured."""
    found = record["findings"][-1] if record["findings"] else {}
    labels = {
        "estimated_kl_of_rounding": "Predicted for the rounding, from the calibration text",
        "held_out_kl_before_finishing": "Measured on held-out calibration text",
        "held_out_kl": "The same, after finishing",
        "confirmed_kl": "Measured on held-out text, for the limit",
    }
    rows = [[label, found[key]] for key, label in labels.items() if key in found and "types" in found]
    for name, score in record.get("scores", {}).items():
        if rows and (parts := score_name_parts(name))[0] == KL:
            rows.append([f"Measured on {parts[1] or 'the evaluation text'}", score["value"]])
    note = "The prediction counts no earlier edit. Text of another kind than the calibration's loses more."
    return [Table("Predicted and measured KL divergence", ["", "Nats"], rows, note)] if rows else []


def _file_blocks(record: dict[str, Any]) -> list[Block]:
    if not (sizes := record.get("sizes")):
        return []
    line = (kind := format_of(record)) and kind.command(Place(".", record.get("side_files", [])), recommended(sizes))
    return [*size_blocks(sizes, record.get("peers", [])), *([Text(f"In the folder, run: {line}")] if line else [])]


def model_report(record: dict[str, Any], of_tasks: Sequence[Section] = ()) -> Report:
    savings, scores = record["savings"], record.get("scores", {})
    types = found_types(record["findings"])
    highlights = [("Size", shown_size(savings["bytes"]["after"]))] if types else []
    if (cache_share := savings.get("cache_bytes", {}).get("share_removed", 0)) > 0:
        highlights.append(("KV cache removed", f"{cache_share:.1%}"))
    if savings["parameters"]["share_removed"] > 0 or not highlights:
        highlights.append(("Parameters removed", f"{savings['parameters']['share_removed']:.1%}"))
    if savings["targets"]:
        highlights.append(("Of the targets", f"{savings['targets']['share_removed']:.1%}"))
    highlights += score_highlights(scores)
    loading = (
        "A stock checkpoint: it needs no custom code." if record["stock"] else "Loads with trust_remote_code=True."
    )
    if types:
        is_loaded = (kind := format_of(record)) is not None and kind.library == "transformers"
        loading = f"Quantised as {record['recipe'].get('format', DEFAULT_FORMAT)}. {loading * is_loaded}".strip()
    leads = scores and (record.get("command") == "edit" or "ablation" in record)
    sections = [
        Section("Parameters saved against accuracy", trade_off_blocks(record) if leads else []),
        Section("What each edit costs", ablation_tables(record)),
        Section("Files", _file_blocks(record)),
        Section("Size", [savings_table(savings)]),
        Section("Scores", [*score_blocks(scores), *_predicted_table(record)]),
        *of_tasks,
        Section("Types", type_blocks(types) if types else []),
        Section("Windows", window_blocks(record["plan"], record["findings"])),
        Section("Plan", [*layer_charts(record["plan"]), *_findings_table(record["findings"])]),
        Section("Recipe", [Text(to_yaml(record["recipe"]), "code")]),
    ]
    name = record["model"]["name"] if record["model"] else "A model"
    edits = ", ".join(edit["type"] for edit in record["recipe"]["edits"]) or "none"
    verdict = verdict_blocks(record["verdict"])
    return Report(f"{name}, edited", f"Edits: {edits}. {loading}", sections, highlights, verdict, record["warnings"])


def export_report(record: dict[str, Any]) -> Report:
    sections = [Section("Size", [savings_table(record["savings"]), *map(Text, record["notes"])])]
    if "kl_tail" in record:
        worst = worst_tokens_table("Worst tokens", record["kl_tail"])
        sections.append(Section("Rounding", [replace(worst, detail=True)]))
    sections.append(Section("Scores", score_blocks(record.get("scores", {}))))
    title, verdict = f"{record['model']['name']} as a stock checkpoint", verdict_blocks(record["verdict"])
    return Report(title, "It needs no custom code.", sections, verdict=verdict, warnings=record["warnings"])
