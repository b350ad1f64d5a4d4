"""The compress and eval commands, as a user runs them."""

import json
import math
import signal
import subprocess
import sys

import pytest

from headshear.core import folders
from headshear.recipes import run

from support import cli, cli_json, prose, save_tiny

QUICK = ("--samples", 6, "--seq-len", 48)
UNSUPPORTED = {
    "DeepSeek-V2-Lite": "latent attention",
    "DeepSeek-V3": "latent attention",
    "Gemma-3-27B-it": "multimodal",
    "Phi-3.5-MoE": "not in headshear's table",
    "Qwen2.5-7B-Instruct-AWQ": "quantised (awq)",
    "Qwen3-30B-A3B": "not in headshear's table",
    "Qwen3-8B-FP8": "quantised (fp8)",
    "StableLM-3B": "not in headshear's table",
    "gpt-oss-20b": "quantised",
}


def test_the_bare_command_says_what_it_chose_and_what_it_saved(tiny, tmp_path):
    result = cli("compress", tiny, "-o", tmp_path / "out", *QUICK)
    for notice in ("the model samples itself", "tokens of pydoc", "Running on"):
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


def test_dry_run_on_real_configs(data):
    totals = {}
    for folder in sorted((data / "configs").iterdir()):
        if folder.name in UNSUPPORTED:
            assert UNSUPPORTED[folder.name] in cli("compress", folder, "--dry-run", status=2).stderr
            continue
        results = cli_json("compress", folder, "--dry-run")
        assert results["savings"]["targets"]["share_removed"] == pytest.approx(0.5)
        totals[folder.name] = results["savings"]["parameters"]["before"]
        assert sum(results["memory_bytes"].values()) > 2 * totals[folder.name]
    assert (totals["Llama-3.1-8B-Instruct"], totals["Qwen2.5-7B"]) == (8_030_261_248, 7_615_616_512)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.json", {"model_type": "gpt2"}, "no rotary position embedding"),
        ("config.json", {"model_type": "bert"}, "not a decoder-only"),
        ("config.json", {"model_type": "gpt_oss"}, "learned sinks"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "not in headshear's table"),
        ("config.json", {"model_type": "llama", "architectures": ["LlamaModel"]}, "it is a LlamaModel"),
        ("adapter_config.json", {}, "bare peft adapter"),
    ],
)
def test_unsupported_models_are_refused_from_the_config_alone(name, content, reason, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_text(json.dumps(content))
    assert reason in cli("compress", tmp_path / "model", "-o", tmp_path / "out", status=2).stderr


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_outputs_never_replace_inputs_or_strangers_files(tmp_path):
    model = save_tiny(tmp_path / "model")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    for output, message in ((model, "in use"), (tmp_path, "in use"), (tmp_path / "notes", "neither a model")):
        assert message in cli("compress", model, "-o", output, "--overwrite", status=2).stderr
    assert "Pass --overwrite" in cli("compress", model, "-o", save_tiny(tmp_path / "other"), status=2).stderr


def test_a_full_disk_leaves_the_earlier_output_as_it_was(tiny, tmp_path, monkeypatch):
    before = contents(save_tiny(tmp_path / "out"))

    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(run, "write_records", no_room)
    result = cli("compress", tiny, "-o", tmp_path / "out", "--overwrite", "--method", "svd", "--no-eval", status=1)
    assert "No space left" in result.stderr
    assert contents(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_output_and_the_next_one_finishes(sent, tiny, tmp_path, cache):
    arguments = ["compress", str(tiny), "-o", str(tmp_path / "out"), "--samples", "6", "--seq-len", "48"]
    with subprocess.Popen(
        [sys.executable, "-m", "headshear", *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "Measuring the original" in line)
        process.send_signal(sent)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert not (tmp_path / "out").exists()
    assert "Reusing cached statistics" in cli(*arguments).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out"]


def test_an_output_caught_between_its_two_renames_comes_back(tmp_path):
    old = folders.work_folder(tmp_path / "out") / "old"
    old.mkdir(parents=True)
    (old / "results.json").write_text("earlier")
    with pytest.raises(ZeroDivisionError), folders.staged(tmp_path / "out"):
        raise ZeroDivisionError
    assert (tmp_path / "out" / "results.json").read_text() == "earlier"
