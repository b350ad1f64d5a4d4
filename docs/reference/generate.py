"""Writes flags.md and recipe-keys.md from the code. `make reference` runs it."""

import inspect
import json
from pathlib import Path

import typer

from headshear import Calibration, Recover
from headshear.api.flags import CompressFlags, EditFlags
from headshear.cli.app import app
from headshear.editors import EDITS
from headshear.evaluate.registry import TASKS
from headshear.formats.registry import FORMATS
from headshear.recipes.schema import Recipe

NOTICE = "`make reference` writes this page from the code."
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', ' or ') for cell in line)} |" for line in lines)


def commands(command, path):
    if not (children := getattr(command, "commands", None)):
        yield path, command
    for name, child in (children or {}).items():
        yield from commands(child, f"{path} {name}")


def flag_row(option):
    names = ", ".join(f"`{name}`" for name in [*option.opts, *option.secondary_opts])
    return names, option.help or ""


def flags_page():
    found, shared, sections = dict(commands(typer.main.get_command(app), "headshear")), {}, []
    for path, command in found.items():
        options = [own for own in command.params if own.param_type_name == "option"]
        common = [own for own in options if getattr(own, "rich_help_panel", None) == "Shared options"]
        shared |= dict(map(flag_row, common))
        arguments = [own.metavar or own.name.upper() for own in command.params if own not in options]
        sections += [f"## `{' '.join([path, *arguments])}`", " ".join(command.help.split())]
        if rows := [flag_row(own) for own in options if own not in common]:
            sections.append(table(["Flag", "Meaning"], rows))
        sections += [f"Shared flags: {', '.join(f'`{own.opts[0]}`' for own in common)}."] * bool(common)
    return ["# Flags", NOTICE, *sections, "## Shared flags", table(["Flag", "Meaning"], shared.items())]


def limits(annotation):
    """The choices and bounds that an option's type holds, at any depth."""
    if getattr(annotation, "__name__", "") == "Literal":
        return [", ".join(f"`{choice}`" for choice in annotation.__args__)]
    bounds = [f"{words} {getattr(annotation, key):,}" for key, words in _BOUNDS.items() if hasattr(annotation, key)]
    inner = (own for name in ("__args__", "__metadata__", "metadata") for own in getattr(annotation, name, ()))
    return bounds + [words for own in inner for words in limits(own)]


def key_rows(section, options):
    for key, field in options.model_fields.items():
        if key in ("type", "task", "quantize") or (key == "format" and options is not Recipe):
            continue
        declared = [*EditFlags.declared().items(), *CompressFlags.declared().items()]
        flags = dict.fromkeys(
            f"`--{name.replace('_', '-')}`" for name, own in declared if own.key == f"{section}.{key}"
        )
        default = field.default if isinstance(field.default, (str, int, float, list)) else None
        shown = "Required" if field.is_required() else "" if default is None else f"`{json.dumps(default)}`"
        yield f"`{key}`", shown, "; ".join(dict.fromkeys(limits(field) + limits(field.annotation))), ", ".join(flags)


def keys_section(title, section, options):
    rows = list(key_rows(section, options))
    described = inspect.cleandoc(options.__dict__.get("__doc__") or "")
    return [title, described, table(["Key", "Default", "Allowed", "Flag"], rows) if rows else ""]


def keys_page():
    parts = ["# Recipe keys", f"{NOTICE} [Recipes](../recipes.md) explains how they fit together."]
    parts += keys_section("## The top level", "recipe", Recipe)
    parts += keys_section("## `calibration`", "calibration", Calibration) + keys_section(
        "## `recover`", "recover", Recover
    )
    for title, kinds in (("Edits", EDITS), ("Formats", FORMATS), ("Tasks", TASKS)):
        parts.append(f"## {title}")
        for name, kind in kinds.built_in.items():
            parts += keys_section(f"### `{name}`", "recipe" if kinds is FORMATS else name, kind)
    return parts


def pages():
    return {
        name: "\n\n".join(filter(None, parts)) + "\n"
        for name, parts in {"flags.md": flags_page(), "recipe-keys.md": keys_page()}.items()
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
