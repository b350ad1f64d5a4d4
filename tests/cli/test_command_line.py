"""The compress and eval commands, as a user runs them."""

import json
import math
import subprocess
import sys

import pytest

from headshear.evaluate.registry import TASKS

from support import cli, cli_json, prose, save_output, save_tiny

QUICK = ("--samples", 6, "--seq-len", 48)
UNSUPPORTED = {
    "DeepSeek-V2-Lite": "It takes these edits: mlp_width",
    "DeepSeek-V3": "no layer has attention with linear Q, K, V",
    "Qwen2.5-7B-Instruct-AWQ": "quantised (awq",
}


def test_the_bare_command_says_what_it_chose_and_what_it_saved(tiny, tmp_path):
    result = cli("compress", tiny, "-o", tmp_path / "out", *QUICK)
    for notice in ("the model writes itself: conversations", "[3 of 6] Saving", "tokens of pydoc", "Running on"):
        assert notice in result.stderr
        assert notice not in result.stdout
    for row in ("Q/K parameters", "All parameters", "Bytes on disk", "perplexity (pydoc)", "KL to the original"):
        assert row in result.stdout
    assert {"recipe.yaml", "results.json", "report.html"} <= {file.name for file in (tmp_path / "out").iterdir()}

    saved = json.loads((tmp_path / "out" / "results.json").read_text())
    measured = cli_json("eval", tmp_path / "out", "--baseline", tiny, "--seq-len", 48)
    assert measured["scores"] == saved["scores"]
    score = saved["scores"]["perplexity (pydoc)"]
    assert score["interval"][0] < score["value"] == pytest.approx(math.exp(saved["tasks"][0]["loss"]))
    predicted = cli_json("compress", tiny, "--dry-run")["savings"]["parameters"]
    assert predicted["after"] == pytest.approx(saved["savings"]["parameters"]["after"], rel=0.01)


def test_evaluating_on_the_calibration_text_warns_and_shows_another(tiny, tmp_path):
    (tmp_path / "a.txt").write_text(prose()[90_000:92_000])
    texts = ("--calibration", tmp_path / "a.txt", "--text", tmp_path / "a.txt")
    results = cli_json("compress", tiny, "-o", tmp_path / "out", *texts, *QUICK)
    assert {"perplexity (a.txt)", "perplexity (pydoc)"} <= results["scores"].keys()
    (warning,) = results["warnings"]
    assert "(a.txt) overlaps the calibration text" in warning


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from headshear.cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "compress", "--help"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Calibrate, compress" in result.stdout


def test_help_names_every_task():
    shown = cli("eval", "--help").stdout
    assert [name for name in TASKS.built_in if name not in shown] == []


def test_dry_run_on_real_configs(data):
    totals = {}
    for folder in sorted((data / "configs").iterdir()):
        if folder.name in UNSUPPORTED:
            assert UNSUPPORTED[folder.name] in cli("compress", folder, "--dry-run", status=2).stderr
            continue
        results = cli_json("compress", folder, "--dry-run", "--no-stream")
        assert results["savings"]["targets"]["share_removed"] == pytest.approx(0.5)
        assert {"low_rank", "quantize", "top_n"} <= set(results["supported_edits"])
        totals[folder.name] = results["savings"]["parameters"]["before"]
        assert sum(results["memory_bytes"].values()) > 2 * totals[folder.name]
    assert (totals["Llama-3.1-8B-Instruct"], totals["Qwen2.5-7B"]) == (8_030_261_248, 7_615_616_512)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.json", {"model_type": "gpt2"}, "no layer has attention with linear Q, K, V"),
        ("config.json", {"model_type": "t5"}, "not a decoder-only"),
        ("config.json", {"model_type": "bert"}, "changes what is predicted before it"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "has no model_type 'own'"),
        ("config.json", {"model_type": "llama", "architectures": ["LlamaModel"]}, "it is a LlamaModel"),
        ("adapter_config.json", {}, "names no base model"),
    ],
)
def test_unsupported_models_are_refused_from_the_config_alone(name, content, reason, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_text(json.dumps(content))
    assert reason in cli("compress", tmp_path / "model", "-o", tmp_path / "out", status=2).stderr


def test_outputs_never_replace_inputs_or_strangers_files(tmp_path):
    model = save_tiny(tmp_path / "model")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    for output, message in ((model, "in use"), (tmp_path, "in use"), (tmp_path / "notes", "holds mine.txt")):
        assert message in cli("compress", model, "-o", output, "--overwrite", status=2).stderr
    assert "Pass --overwrite" in cli("compress", model, "-o", save_output(tmp_path / "other"), status=2).stderr
