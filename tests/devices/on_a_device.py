"""Every edit, format and task on a GPU, real or simulated. The CPU knows the answers.

test_devices.py runs this file. For a part of it: HEADSHEAR_TEST_DEVICE=cuda pytest tests/devices/on_a_device.py -k NAME
"""

import contextlib
import functools
import json
import os

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

import headshear as hs
from headshear.editors import EDITS
from headshear.evaluate.registry import TASKS
from headshear.execution.precision import pick_dtype
from headshear.models.costs import tensor_bytes
from headshear.reports import page
from headshear.system.disk_cache import mapped
from headshear.system.options import Compute

import simulated_device as sim
from llama_cpp import gguf_model, save_gguf_model
from support import apply, logits, prose, save_tiny, tiny_model, tiny_tokenizer, tokens

DEVICE = os.environ.get("HEADSHEAR_TEST_DEVICE", "sim")
IS_SIMULATED = DEVICE == "sim"
if IS_SIMULATED:
    sim.install()
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason="it needs the simulated Mac")
pytestmark = pytest.mark.filterwarnings(
    "ignore:Recovery did not bring",
    "ignore:The model is too weak",
    "ignore:A dense copy gives the saving back",
    "ignore:Sampling calibration text reads the whole streamed model",
)

TEXT = {"text": "pydoc", "samples": 3, "seq_len": 32}
# "large" is a CUDA card so small that the model is measured a layer at a time, and "two" splits the layers.
WHOLE = "mps" if IS_SIMULATED else "cuda"
SPLIT = ["two"] * (IS_SIMULATED or torch.cuda.device_count() > 1)
PLACES = (WHOLE, "large", *SPLIT)
ON_TWO = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.layers.1": 1}
ON_TWO |= {"model.norm": 1, "lm_head": 1}

RECIPES = {
    "whole-model": ([hs.LowRank(targets="all", remove=0.3)], {"calibration": hs.Calibration(**TEXT, mix_share=0.3)}),
    "baselines": ([hs.LowRank(method="power", threshold=0.5, layers=0), hs.LowRank(method="whitened", layers=1)], {}),
    "mlp_width": ([hs.MlpWidth(width=24, layers=1), hs.LowRank(method="svd")], {}),
    "attention": ([hs.Rope(angle=0.5, gain=2.0, heads="0-1"), hs.TopN(n=3), hs.Window(size=5, cache_bits=8)], {}),
    "top_n": ([hs.TopN(n=4, fast_decode=True, layers=0), hs.TopN(mass=0.8, mean_value=True, layers=1)], {}),
    "rope_search": ([hs.Rope(gain=3.0), hs.RopeSearch(length=64, trained_length=32, samples=1, trials=3)], {}),
    "window": ([hs.Window(remove=0.3, context=64, samples=1)], {}),
    "window-stock": ([hs.Window(remove=0.3, context=64, samples=1, stock=True)], {}),
    "recovery": ([hs.LowRank()], {"recover": hs.Recover(steps=2)}),
    "lora": ([hs.Rope(angle=0.5)], {"recover": hs.Recover(steps=2, rank=2)}),
    "quantize": ([hs.Quantize(bits=4.5, types="IQ4_NL")], {}),
}
MEASURED = {
    "perplexity": {"samples": 2, "seq_len": 32},
    "chat": {"limit": 2, "max_new_tokens": 3},
    "position-loss": {"samples": 2, "seq_len": 64},
    "passkey": {"lengths": [200], "samples": 1},
    "recall": {"samples": 1, "seq_len": 128},
    "retrieval": {"samples": 1, "background": [0]},
    "markov": {"samples": 2, "seq_len": 32},
    "graph-walk": {"samples": 2, "seq_len": 48, "graph": "grid:2x2", "words": list("abcdefimnopstw")},
    "inspect": {"samples": 2, "seq_len": 32},
    "longbench": {"tasks": ["hotpotqa"], "max_length": 64},
    "longbench-e": {"tasks": ["hotpotqa"], "max_length": 64},
    "longbench-v2": {"max_length": 128},
    "lm-eval": {},
}


@pytest.fixture(autouse=True)
def _nothing_shared(cache, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST_SPILL", 1)
    monkeypatch.setattr(page, "_image_source", lambda block: "")


@contextlib.contextmanager
def card(kind="cuda", room=2**34):
    """A device with that many bytes free. It gives a function that says whether it has been used."""
    if IS_SIMULATED:
        with sim.like(kind, sim.usage.held + room):
            yield lambda: sim.usage.calls["mm"] + sim.usage.calls["addmm"]
        return
    total, before = torch.cuda.memory_allocated() + room, torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (total - torch.cuda.memory_reserved(device), total))
        yield lambda: torch.cuda.memory_stats()["allocation.all.allocated"] - before


@contextlib.contextmanager
def placed(model, place):
    """Each place has a cache of its own, or one's measurements would stand in for another's."""
    room = [20 * tensor_bytes(model)] * (place == "large")
    with pytest.MonkeyPatch.context() as patch, card("mps" if place == "mps" else "cuda", *room) as work_done:
        patch.setenv("HEADSHEAR_CACHE", f"{os.environ['HEADSHEAR_CACHE']}-{place}")
        if place == "two":
            yield dispatch_model(model, {name: f"{DEVICE}:{index}" for name, index in ON_TWO.items()})
        else:
            yield model if place == "cpu" else model.to(DEVICE)
    assert place == "cpu" or work_done()


def edited_logits(name, place):
    edits, options = RECIPES[name]
    with placed(gguf_model(), place) as model:
        apply(model, *edits, **{"calibration": hs.Calibration(**TEXT, sampled=0, mix_share=0.0)} | options)
        assert {parameter.device.type for parameter in model.parameters()} == {"cpu" if place == "cpu" else DEVICE}
        return logits(model, tokens().to(model.device)).cpu()


expected_logits = functools.cache(functools.partial(edited_logits, place="cpu"))


def test_no_edit_or_task_is_left_out():
    assert {edit.type for edits, _ in RECIPES.values() for edit in edits} == set(EDITS.built_in)
    # cost times the saved files in a new process, which has no simulated device.
    assert {*MEASURED, "cost"} == set(TASKS.built_in)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", RECIPES)
def test_an_edit_gives_the_cpus_model(name, place):
    if (name, place) == ("window-stock", "two"):
        with pytest.raises(hs.InputError, match="several devices"):
            edited_logits(name, place)
        return
    found, expected = edited_logits(name, place), expected_logits(name)
    # The rounding of a sum can tip a quantised weight to its neighbouring level.
    is_rounded = RECIPES[name][0][0].type == "quantize"
    assert (found - expected).norm() < (0.5 if is_rounded else 0.02) * (expected - logits(gguf_model())).norm()


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("rows"), prose()[:150]
    row = {"input": "What?", "context": text, "answers": [text], "length": 9}
    question = {"_id": "1", "domain": "a", "sub_domain": "b", "difficulty": "easy", "length": "short", "answer": "A"}
    question |= {"question": "What?", "context": text} | {f"choice_{letter}": letter for letter in "ABCD"}
    for name, content in {"hotpotqa.jsonl": row, "hotpotqa_e.jsonl": row, "v2.jsonl": question}.items():
        (folder / name).write_text(json.dumps(content) + "\n")
    source = {"data_files": {"test": str(folder / "hotpotqa.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": "read", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": ""}
    (folder / "read.yaml").write_text(
        json.dumps(task | {"output_type": "loglikelihood_rolling", "doc_to_target": "context"})
    )
    data = {"longbench": folder, "longbench-e": folder, "longbench-v2": folder / "v2.jsonl"}
    own = {name: {"longbench_data": str(path)} for name, path in data.items()}
    own["lm-eval"] = {"tasks": ["read"], "include_path": str(folder)}
    return {name: {"task": name} | options | own.get(name, {}) for name, options in MEASURED.items()}


@pytest.mark.parametrize("name", MEASURED)
def test_a_task_gives_the_cpus_scores(name, tasks):
    def measured(place):
        edits = [hs.Window(size=16, layers=1), hs.Rope(angle=0.5, layers=0)]
        with placed(tiny_model(), place) as baseline, placed(tiny_model(), place) as model:
            result = hs.score(apply(model, *edits), [tasks[name]], tokenizer=tiny_tokenizer(), baseline=baseline)
        heads = result.results["tasks"][0]["heads"] if name == "inspect" else []
        measures = [value for head in heads for value in head.values() if isinstance(value, float)]
        return [*measures, *(score.value for score in result.scores.values())]

    expected = measured("cpu")
    assert expected
    for place in (WHOLE, *SPLIT):
        assert measured(place) == pytest.approx(expected, rel=1e-3, abs=1e-5), place


@pytest.mark.parametrize(
    "flags",
    [
        {"targets": "all", "remove": 0.3, "stream": True, "calibration": "self"},
        {"remove_cache": 0.3, "context": 64, "stock": True, "stream": True},
        {"bits": 4.5, "types": "Q4_0"},
        {"bits": 4.5, "types": "W4G32", "format": "compressed-tensors", "stream": True},
    ],
    ids=["checkpoint", "stock", "gguf", "compressed-tensors"],
)
def test_a_command_writes_and_scores_what_the_cpu_does(flags, tmp_path, monkeypatch):
    source, found = save_gguf_model(tmp_path / "model"), []
    flags = flags | ({} if "calibration" in flags else {"calibration": "pydoc", "mix_share": 0})
    flags |= {"samples": 2, "seq_len": 16, "tasks": "perplexity", "settings": {"perplexity.samples": 2}}
    for device in ("cpu", DEVICE):
        monkeypatch.setenv("HEADSHEAR_CACHE", str(tmp_path / f"cache-{device}"))
        with card():
            result = hs.compress_model(source, **flags, device=device, output=tmp_path / device)
        found.append(result.scores["KL to the original (pydoc)"].value)
    assert found[1] == pytest.approx(found[0], rel=0.2 if "bits" in flags else 0.01)
    # The layers fit on the card, so they stay there while the text is sampled.
    assert not any("reads the whole streamed model" in warning for warning in result.results["warnings"])


def test_a_dense_export_of_a_model_on_the_device(tmp_path):
    with placed(tiny_model(), "cuda") as model:
        hs.export(apply(model, hs.LowRank()), tokenizer=tiny_tokenizer(), device=DEVICE, output=tmp_path / "out")
        expected = logits(model, tokens().to(DEVICE)).cpu()
    assert_close(logits(hs.load(tmp_path / "out", device="cpu")[0]), expected, atol=1e-4, rtol=1e-4)


def test_experts_quantise_to_the_cpus_loss():
    def loss(place):
        with placed(gguf_model("qwen3_moe", num_hidden_layers=1), place) as model:
            apply(model, hs.Quantize(bits=8.5, types="W8G32"), format="compressed-tensors")
            return hs.perplexity(model, tiny_tokenizer(), samples=2, seq_len=32)

    assert loss("large") == pytest.approx(loss("cpu"), rel=0.01)


def test_lattices_and_finishing_give_the_cpus_divergence():
    sizes = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "intermediate_size": 256}

    def found(place):
        with placed(gguf_model(**sizes, num_hidden_layers=1), place) as model:
            return apply(model, hs.Quantize(types="IQ2_XS")).headshear_history.findings[-1]

    expected = found("cpu")
    for place in (WHOLE, "large"):
        assert found(place)["held_out_kl"] == pytest.approx(expected["held_out_kl"], rel=0.25)


@pytest.mark.parametrize(("dtype", "place"), [(torch.bfloat16, WHOLE), (torch.float16, "cuda")])
def test_a_16_bit_checkpoint_computes_in_its_own_type(dtype, place):
    def recovered(where):
        with placed(tiny_model(dtype=dtype), where) as model:
            assert pick_dtype(model, Compute()) == dtype or where == "cpu"
            apply(model, hs.LowRank(targets="all", remove=0.3), recover=hs.Recover(steps=2))
            return model.headshear_history.findings[-1]

    found, expected = recovered(place), recovered("cpu")
    for name in ("held_out_kl_before", "held_out_kl_after"):
        assert found[name] == pytest.approx(expected[name], rel=0.25)


def test_the_forecast_counts_the_card_and_the_host_apart(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "model")

    def forecast(**flags):
        with card():
            return hs.compress_model(source, device=DEVICE, dry_run=True, no_eval=True, **flags).results

    small, large = forecast(batch_size=1), forecast(batch_size=16)
    assert "libraries" in small["host_memory_bytes"].keys() - small["memory_bytes"].keys()
    assert sum(large["memory_bytes"].values()) > 4 * sum(small["memory_bytes"].values())
    monkeypatch.setenv("HEADSHEAR_HOST_MEMORY_GB", "0.2")
    assert "of the host's, and 200.0 MB is usable" in forecast()["refusal"]


@simulated_only
def test_a_macs_gpu_and_host_draw_on_one_memory(tmp_path):
    with sim.like("mps"):
        found = hs.compress_model(save_tiny(tmp_path), device="sim", dry_run=True, no_eval=True).results
    assert found["host_memory_bytes"]["what the GPU holds in it"] == sum(found["memory_bytes"].values())


@simulated_only
def test_the_simulated_mac_refuses_to_move_and_widen_at_once():
    with sim.like("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="sim").to("cpu", torch.float64)
