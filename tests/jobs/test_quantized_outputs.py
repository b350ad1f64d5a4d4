"""The commands on quantised files: compress, eval, sweep and publish, as a user runs them."""

import json

import huggingface_hub
import pytest
from huggingface_hub import ModelCard

from headshear.compress.quantize import quantizer
from headshear.formats.gguf.reading import read_model
from headshear.publishing.card import card_for_repository
from headshear.system.disk_cache import mapped

from llama_cpp import logit_error, save_gguf_model
from support import cli, cli_json, save_tiny

TEXT = ("--calibration", "pydoc", "--samples", 4, "--seq-len", 48)
QUICK = ("--size", "110kB", "--types", "q4_0,Q8_0", *TEXT)
KL = "KL to the original (pydoc)"


@pytest.fixture(autouse=True)
def _no_login(monkeypatch):
    """Without a token, a dry run of publish asks no hub."""
    monkeypatch.setattr("headshear.publishing.run.get_token", lambda: None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_gguf_model(tmp_path_factory.mktemp("models") / "small")


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made") / "out"
    return folder, cli_json("compress", source, *QUICK, "-o", folder)


def test_the_folder_holds_one_file_of_that_size_and_a_card_that_runs_it(made):
    folder, results = made
    file = next(folder.glob("small-*bpw-*.gguf"))
    assert results["files"] == [
        "Modelfile",
        "README.md",
        "params",
        "recipe.yaml",
        "report.html",
        "results.json",
        file.name,
    ]
    assert 104_000 < file.stat().st_size == results["savings"]["bytes"]["after"] <= 110_000
    assert results["savings"]["parameters"]["share_removed"] == 0
    assert "Bits a weight" in (folder / "report.html").read_text()
    card = ModelCard.load(folder / "README.md")
    assert "gguf" in card.data.tags
    assert f"llama-cli -m path/to/this/folder/*{file.name.removeprefix('small')} " in card.text
    assert file.name.replace("small", "q") in cli_json("publish", folder, "me/q-GGUF", "--dry-run")["uploaded"]


def test_eval_takes_the_file_or_its_folder_as_model_and_as_baseline(made, source):
    folder, results = made
    scored = cli_json("eval", file := next(folder.glob("*.gguf")), "--baseline", source, "--seq-len", 48)
    assert scored["scores"] == results["scores"]
    assert (scored["model"]["name"], scored["savings"]["bytes"]) == (file.name, results["savings"]["bytes"])
    assert scored["types"] == results["findings"][0]["types"]
    assert cli_json("eval", folder, "--baseline", folder, "--seq-len", 48)["scores"][KL]["value"] < 1e-6
    assert "llama-bench" in cli("eval", folder, "--tasks", "cost", status=2).stderr
    assert "is quantised" in cli("compress", folder, "--dry-run", status=2).stderr


def test_a_dry_run_refuses_a_size_that_cannot_be_met(source):
    assert "The least is" in cli("compress", source, "--size", "20kB", "--dry-run", status=2).stderr
    assert cli_json("compress", source, *QUICK, "--dry-run")["savings"]["bytes"]["after"] == 110_000


def test_a_streamed_run_that_is_stopped_resumes_to_the_resident_model(made, source, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST_SPILL", 1)
    arguments, round_part, calls = (
        ("compress", source, *QUICK, "--stream", "-o", tmp_path / "out"),
        quantizer.Quantizer._estimate,
        [],
    )

    def stops_once(*given):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return round_part(*given)

    monkeypatch.setattr(quantizer.Quantizer, "_estimate", stops_once)
    cli(*arguments, status=130)
    results = cli_json(*arguments)
    assert len(calls) == 5
    assert results["findings"][0]["types"] == made[1]["findings"][0]["types"]
    assert results["scores"][KL]["value"] == pytest.approx(made[1]["scores"][KL]["value"], rel=0.1)
    file = next(tmp_path.glob("out/*.gguf"))
    assert all(mapped.is_mapped(values) for values in read_model(file, "cpu", stream=True).parameters())
    assert logit_error(file, read_model(file)) < 0.04


def test_a_sweep_plots_megabytes_and_agrees_with_the_saved_file(made, source, tmp_path):
    folder, results = made
    recipe = (folder / "recipe.yaml", "sweep.edits.0.size=[110kB, 130kB]")
    swept = cli_json("sweep", *recipe, "--model", source, "-o", tmp_path / "sweep")
    assert swept["trials"][1]["scores"][KL]["value"] == pytest.approx(results["scores"][KL]["value"], rel=1e-3)
    assert swept["pareto"][KL] == [0, 2, 1]
    assert "| MB " in (page := (tmp_path / "sweep" / "report.md").read_text())
    assert "Types, trial 2" in page


def test_compressed_tensors_are_written_scored_and_published(source, tmp_path):
    flags = ("--bits", 6, "--format", "compressed-tensors", *TEXT)
    results = cli_json("compress", source, *flags, "-o", tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size <= results["savings"]["bytes"]["after"]
    assert cli_json("eval", tmp_path, "--baseline", source, "--seq-len", 48)["scores"] == results["scores"]
    assert "vllm serve me/q\n" in card_for_repository((tmp_path / "README.md").read_text(), "me/q", None, None)
    assert "has no kernel for W8" in results["verdict"]["runtime"]
    assert "tokenizer.json" in cli_json("publish", tmp_path, "me/q", "--dry-run")["uploaded"]


def test_a_budget_that_4_bits_meet_about_as_well_uses_no_other(source, tmp_path):
    results = cli_json("compress", source, "--bits", 4.6, "--format", "compressed-tensors", *TEXT, "-o", tmp_path)
    assert all(name.startswith("W4") for name in results["findings"][0]["types"].values())
    assert "on a GPU, and on a CPU with AVX-512." in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("types", "said"), [((), "on a CPU with AMX."), (("--types", "W4G32"), "no kernel for W4G32 experts.")]
)
def test_experts_keep_to_the_groups_that_vllm_takes_on_a_cpu(types, said, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", hidden_size=64, moe_intermediate_size=64)
    flags = ("--bits", 4.6, "--format", "compressed-tensors", *types, *TEXT)
    assert said in cli_json("compress", source, *flags, "-o", tmp_path / "out")["verdict"]["runtime"]


def test_a_budget_with_room_for_everything_gives_the_unrounded_model(source, tmp_path):
    result = cli("compress", source, "--size", "1GB", "--format", "compressed-tensors", *TEXT, "-o", tmp_path, "--json")
    assert "none was rounded" in result.stderr
    assert json.loads(result.stdout)["scores"][KL]["value"] < 1e-6


def test_a_file_on_the_hub_is_named_after_its_repository(made, monkeypatch):
    def download(repository, name, revision):
        huggingface_hub.utils.validate_repo_id(repository)
        return {("me/q", "small.gguf"): next(made[0].glob("*.gguf"))}[repository, name]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert cli_json("eval", "me/q/small.gguf", "--dry-run")["model"]["name"].startswith("small")
