"""Two real CPU processes against one. No count of windows or rows here divides by two."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from torch.testing import assert_close

import headshear as hs

from llama_cpp import save_gguf_model
from support import cli, cli_json, logits, prose

pytestmark = pytest.mark.usefixtures("cache")
PERPLEXITY = {"task": "perplexity", "samples": 23, "seq_len": 100}


def on_two_processes(cache, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "headshear", *map(str, arguments), "--json"]
    environment = os.environ | {"HEADSHEAR_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Sharing the work among 2 processes") == 1
    # This fails if both processes print.
    return json.loads(result.stdout), result.stderr


def write_recipe(folder, model, **values):
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"version": 1, "model": str(model)} | values))
    return folder / "recipe.yaml"


def values(scores):
    return {name: score["value"] for name, score in scores.items()}


@pytest.fixture
def longbench(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    texts = [prose()[900 * index :][: 60 + 40 * index] for index in range(3)]
    rows = [{"input": "What?", "context": text, "answers": [text], "length": 9} for text in texts]
    (folder / "hotpotqa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"task": "longbench", "tasks": ["hotpotqa"], "longbench_data": str(folder), "max_length": 128}


def test_calibration_recovery_perplexity_chat_and_longbench(tiny, tmp_path, longbench):
    recipe = write_recipe(
        tmp_path,
        tiny,
        calibration={"text": "pydoc", "samples": 19, "seq_len": 64, "sampled": 2},
        edits=[{"type": "low_rank", "targets": "all", "remove": 0.3}, {"type": "rope", "gain": 3.0}],
        recover={"steps": 8, "batch": 3},
        evaluate=[PERPLEXITY, longbench, {"task": "chat", "limit": 3, "max_new_tokens": 4}],
    )
    arguments = ("run", recipe, "--batch-size", 1, "--device", "cpu", "-o")
    one = cli_json(*arguments, tmp_path / "one")
    two, notices = on_two_processes(tmp_path / "shared", *arguments, tmp_path / "two")
    assert two["plan"] == one["plan"]
    assert two["findings"][-1]["best_step"] == one["findings"][-1]["best_step"] > 0
    assert_close(two["findings"][-1]["checks"], one["findings"][-1]["checks"], atol=0, rtol=1e-3)
    assert values(two["scores"]) == pytest.approx(values(one["scores"]), rel=1e-3)
    assert_close(*(logits(hs.load(tmp_path / name)[0]) for name in ("one", "two")), atol=2e-3, rtol=2e-3)
    for name in ("pred/hotpotqa.jsonl", "baseline/pred/hotpotqa.jsonl"):
        assert (tmp_path / "two" / name).read_text() == (tmp_path / "one" / name).read_text()
    # Had both processes made every prediction, each file of the cache would hold six.
    assert [len(file.read_text().splitlines()) for file in (tmp_path / "shared").rglob("*.jsonl")] == [3] * 4
    assert "damaged" not in notices
    assert not list(tmp_path.glob(".*"))


def test_a_streamed_sweep_with_fewer_batches_than_processes_and_its_resumption(tiny, tmp_path):
    recipe = write_recipe(
        tmp_path,
        tiny,
        calibration={"text": "pydoc", "samples": 5, "seq_len": 48},
        edits=[{"type": "low_rank", "remove": 0.5}],
        evaluate=[PERPLEXITY],
        sweep={"edits.0.method": ["fisher", "power", "whitened"]},
    )
    one = cli_json("sweep", recipe, "--device", "cpu", "-o", tmp_path / "one")
    arguments = (tmp_path / "shared", "sweep", recipe, "--device", "cpu", "--stream", "-o", tmp_path / "two")
    on_two_processes(*arguments, "sweep.edits.0.method=[fisher, power]")
    two, notices = on_two_processes(*arguments, "--overwrite")
    assert "Reusing 3 of 4 rows" in notices
    for ours, theirs in zip(two["trials"], one["trials"], strict=True):
        assert ours["plan"] == theirs["plan"]
        assert values(ours["scores"]) == pytest.approx(values(theirs["scores"]), rel=1e-4)


def test_quantising_shares_its_layers_and_tables(tmp_path):
    model = save_gguf_model(tmp_path / "model", "qwen2")
    text = ("--calibration", "pydoc", "--samples", 5, "--seq-len", 48, "--batch-size", 1, "--device", "cpu")
    arguments = ("compress", model, "--bits", 6, "--types", "Q4_0,Q8_0", "--tasks", "perplexity", *text, "-o")
    one = cli_json(*arguments, tmp_path / "one")
    two, _ = on_two_processes(tmp_path / "shared", *arguments, tmp_path / "two")
    assert two["findings"][0]["types"] == one["findings"][0]["types"]
    # The rounding of a sum can tip a weight to its neighbouring level.
    assert values(two["scores"]) == pytest.approx(values(one["scores"]), rel=0.1)
    assert next((tmp_path / "two").glob("*.gguf")).stat().st_size == one["savings"]["bytes"]["after"]


def test_streamed_processes_finish_a_coarse_file_as_one_does(tmp_path):
    model = save_gguf_model(tmp_path / "model", hidden_size=256, head_dim=64, intermediate_size=256)
    text = ("--calibration", "pydoc", "--samples", 128, "--seq-len", 48, "--batch-size", 16, "--device", "cpu")
    arguments = ("compress", model, "--bits", 3.45, "--types", "Q3_K", "--no-eval", *text)
    [one] = cli_json(*arguments, "-o", tmp_path / "one")["findings"]
    [two] = on_two_processes(tmp_path / "shared", *arguments, "--stream", "-o", tmp_path / "two")[0]["findings"]
    assert two["held_out_kl"] < two["held_out_kl_before_finishing"]
    assert two["held_out_kl"] == pytest.approx(one["held_out_kl"], rel=0.1)


def test_a_command_that_cannot_share_its_work_refuses_several_processes(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "this command needs one" in cli("inspect", tiny, "-o", tmp_path / "out", status=2).stderr
