"""Choosing windows within a budget, and the stock checkpoint that folds the sink."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import headshear as hs
from headshear.compress.kv_windows.by_layer import first_token_harm, folded_plan, layers_to_spare
from headshear.compress.kv_windows.effects import loss_changes
from headshear.compress.kv_windows.queries import sample_queries
from headshear.compress.kv_windows.sinks import Fold, SinkFit, output_error, tiles_of
from headshear.data.planting import plant
from headshear.data.sources import find_source
from headshear.execution.key_values import held_bytes, next_logits
from headshear.execution.walker import listening
from headshear.models.anatomy import Layer, layer_settings, layers_of
from headshear.models.changes.installing import install, installed
from headshear.models.changes.plans import Sliding
from headshear.system.options import Compute, parse

from support import apply, cli, cli_json, logits, prose, python_without_headshear, save_tiny, tiny_model, tokens

SMALL = ("--context", 64, "--calibration", "pydoc", "--samples", 2, "--seq-len", 32)


@torch.no_grad()
def held(model, length=64):
    prompt, key_values = tokens(1, length), transformers.DynamicCache(config=model.config)
    # Stock sliding layers keep a view of the whole prompt until the next step.
    for part in (prompt[:, :-1], prompt[:, -1:]):
        next_logits(model, key_values, input_ids=part)
    return held_bytes(key_values)


@given(st.integers(0, 3), st.integers(1, 12))
def test_the_estimate_is_the_gradient_times_the_change_of_the_output(sinks, size):
    generator = torch.Generator().manual_seed(size)
    scores, values, gradient = (torch.randn(*shape, generator=generator) for shape in ((10, 10), (10, 4), (10, 4)))
    keys, queries = torch.arange(10), torch.arange(10)[:, None]
    full = scores.masked_fill(keys > queries, -torch.inf)
    cut = full.masked_fill((keys <= queries - size) & (keys >= sinks), -torch.inf)
    expected = ((cut.softmax(-1) - full.softmax(-1)) @ values * gradient).sum(-1)
    found = loss_changes(full.softmax(-1), gradient @ values.T, queries - size, sinks)
    assert_close(found[:, 0], expected, atol=1e-4, rtol=1e-3)


@given(st.integers(32, 700), st.integers(0, 9))
def test_planted_passages_repeat_at_their_bands_distance(length, seed):
    text, edges = torch.arange(2 * length).view(2, -1), [length // 8, length // 2, length]
    planted, passages = plant(text, edges, seed)
    assert {(passage.window, passage.band) for passage in passages} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert (planted != text).sum() == sum(passage.length for passage in passages)
    for passage in passages:
        assert edges[passage.band] < (distance := passage.second - passage.first) <= edges[passage.band + 1]
        for place in passage.asked:
            assert planted[passage.window, place + 1] == text[passage.window, place + 1] - distance


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("remove", "bits"), [(0.3, 16), (0.6, 16), (0.3, 8), (0.7, 8)])
def test_the_cache_really_holds_that_share_less(family, remove, bits):
    model = tiny_model(family, torch.bfloat16)
    before = held(model)
    apply(model, hs.Window(remove=remove, context=64, cache_bits=bits, samples=2))
    assert min(1 - remove, 9 / 16) - 0.1 < held(model) / before <= 1 - remove


def test_a_head_whose_output_is_never_read_gives_up_its_cache_first():
    model = tiny_model()
    model.model.layers[1].self_attn.o_proj.weight.data[:, 32:] = 0
    before = logits(model, tokens(2, 64))
    apply(model, hs.Window(remove=0.2, context=64, samples=2))
    assert layer_settings(model) == [{}, {"window": {"sizes": [None, 8], "sinks": [0, 4]}}]
    assert_close(logits(model, tokens(2, 64)), before, atol=1e-4, rtol=0)


def test_windows_set_by_hand_stack_and_respect_a_sliding_layer():
    model = apply(tiny_model("gemma2"), hs.Window(size=9, sinks=2), hs.Window(size=3, heads="0-1", cache_bits=8))
    assert [layer["window"] for layer in layer_settings(model)] == [
        {"sizes": [3, 6], "sinks": [0, 0], "bits": 8},
        {"sizes": [3, 9], "sinks": [4, 2], "bits": 8},
    ]


def test_recovery_trains_through_the_windows():
    edits = hs.Window(size=4, cache_bits=8), hs.LowRank(remove=0.5)
    plain, recovered = (apply(tiny_model(), *edits, recover=steps) for steps in (None, hs.Recover(steps=8)))
    found = recovered.headshear_history.findings[-1]
    assert (logits(plain) - logits(recovered)).abs().max() > 1e-3, found
    assert held(recovered) == held(plain) < held(tiny_model()) / 10


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"remove": 0.9}, r"at most 0\.812 of the cache at 64 tokens"),
        ("llama", {"size": 8, "heads": 0}, "head 1 shares its keys"),
        ("llama", {"remove": 0.5, "size": 8}, "Give one of them"),
        ("llama", {}, "say how much"),
        ("llama", {"remove": 0.5, "stock": True, "cache_bits": 8}, "no say in its cache's bits"),
        ("qwen3", {"remove": 0.5, "stock": True}, "no place for self_attn.k_norm"),
        ("mistral", {"remove": 0.5, "stock": True}, "already slide by 6"),
    ],
)
def test_what_cannot_be_done_is_refused(family, options, message):
    with pytest.raises(hs.InputError, match=message):
        apply(tiny_model(family), parse(hs.Window, {"context": 64} | options))


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen2", {}), ("mistral", {"sliding_window": None}), ("granite", {})]
)
def test_the_sliding_class_computes_the_same_until_a_layer_slides(family, options):
    model = tiny_model(family, **options)
    before, kind = logits(model), type(model)
    with installed(model, hs.Plan(sliding=Sliding(12, (1,)))):
        assert type(model) is transformers.GraniteSWAForCausalLM
        assert_close(logits(model)[:, :12], before[:, :12], atol=1e-4, rtol=0)
        assert (logits(model) - before).abs().max() > 0.02
    assert type(model) is kind
    assert torch.equal(logits(model), before)


def test_the_stock_class_runs_the_fold_that_was_fitted():
    model, text = tiny_model(), tokens(1, 64)
    [(layer, samples)] = sample_queries(model, [Layer(model, 0)], text, Compute())
    [tile], planted = tiles_of(samples), plant(text, [8, 16, 32, 48, 64], 0)[0]
    fold = Fold(torch.randn(2, 16), torch.randn(4), torch.randn(2, 16))
    heads = (tile.output + output_error(tile, fold, 9)).flatten(0, 1).transpose(0, 1).flatten(1)
    expected, seen = layer.projection("o")(heads), []
    install(model, folded_plan(model, 9, {0: fold}))
    with listening([(model.model.layers[0].self_attn.o_proj, lambda _, output: seen.append(output[0]))]):
        logits(model, planted)
    assert_close(seen[0], expected, atol=1e-4, rtol=0)


def test_a_sink_in_pairs_that_do_not_turn_is_folded_exactly():
    model = apply(tiny_model(), hs.Rope(angle=0.0, layers=0))
    [(_, [sample])] = sample_queries(model, layers_of(model)[:1], tokens(1, 64), Compute())
    # Every query sees the first token, and otherwise only its window.
    [tile], positions = tiles_of([sample]), sample.positions[:, None]
    shown = (torch.arange(64) == 0) | ((torch.arange(64) <= positions) & (torch.arange(64) > positions - 8))
    scores = (tile.query @ sample.view.key[0, :, None].mT).masked_fill(~shown, -torch.inf)
    tile = replace(tile, output=scores.softmax(-1) @ sample.view.value[0, :, None])
    unfolded = Fold(torch.zeros(2, 16), torch.full((4,), -1e4), torch.zeros(2, 16))
    errors = [output_error(tile, fold, 8)[:, :, 8:].norm() for fold in (SinkFit([tile], 8).fold(), unfolded)]
    assert errors[0] < 0.01 * errors[1]


@pytest.mark.parametrize("harmful", [0, 1, 2])
def test_first_layers_whose_fold_would_ruin_short_texts_are_spared(harmful):
    model = tiny_model(num_hidden_layers=8)

    def sparing(first):
        sinks = {index: 3.0 if index < harmful else -3.0 for index in range(first, 8)}
        folds = {i: Fold(torch.zeros(2, 16), torch.full((4,), sink), torch.ones(2, 16)) for i, sink in sinks.items()}
        return folded_plan(model, 16, folds if first < harmful else {7: folds[7]})

    assert layers_to_spare(model, sparing, tokens(2, 64), Compute()) == harmful


def test_only_a_fold_with_an_open_sink_harms_the_first_prediction():
    model, texts = tiny_model(), tokens(1, 49)
    folds = {
        i: Fold(torch.zeros(2, 16), torch.full((4,), sink), torch.ones(2, 16)) for i, sink in enumerate((-1e4, 3.0))
    }
    original = logits(model, texts[0, :48, None]).log_softmax(-1)
    with installed(model, folded_plan(model, 16, {1: folds[1]})):
        wanted = (original.exp() * (original - logits(model, texts[0, :48, None]).log_softmax(-1))).sum(-1).mean()
    assert wanted > 0.01
    assert first_token_harm(model, 16, folds, texts, Compute()).tolist() == pytest.approx([0, wanted.item()], abs=1e-4)


LOAD_ELSEWHERE = """
import json, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=sys.argv[2] == "code")
prompt = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True).encode("A text, 1234.", return_tensors="pt")
run = model.generate(prompt, min_new_tokens=40, max_new_tokens=40, return_dict_in_generate=True, output_logits=True)
plain = model(run.sequences[:, :-1], use_cache=False).logits[0, -40:]
torch.testing.assert_close(torch.cat(run.logits), plain, atol=2e-4, rtol=0)
print(json.dumps([type(model).__name__, run.sequences[0].tolist()]))
"""


@pytest.mark.parametrize("stock", [False, True])
def test_the_command_writes_a_checkpoint_that_runs_without_headshear(stock, tmp_path):
    source, out = save_tiny(tmp_path / "source", "qwen2"), tmp_path / "out"
    results = cli_json("compress", source, "--remove-cache", 0.3, *SMALL, *["--stock"] * stock, "-o", out)
    assert results["stock"] is stock
    assert results["savings"]["cache_bytes"]["context"] == 64
    assert 0.3 <= results["savings"]["cache_bytes"]["share_removed"] < 0.5
    assert (
        results["savings"]["parts"]["mlp"]["share_removed"] == results["savings"]["parts"]["qk"]["share_removed"] == 0
    )
    assert results["scores"]["KL to the original (second half of pydoc, 64 tokens)"]["value"] > 0
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Recall by distance", "Window of each head", "Slash score of each head"))
    assert "KV cache removed" in page
    assert "Parameters removed" not in page

    name, text = json.loads(python_without_headshear(LOAD_ELSEWHERE, out, "stock" if stock else "code"))
    assert name == ("GraniteSWAForCausalLM" if stock else "HeadshearQwen2ForCausalLM")
    prompt = hs.load(source)[1]("A text, 1234.", return_tensors="pt").input_ids
    assert hs.load(out)[0].generate(prompt, min_new_tokens=40, max_new_tokens=40)[0].tolist() == text


def test_streamed_equals_resident(tiny, tmp_path, cache):
    plans = [
        cli_json("compress", tiny, "--remove-cache", 0.5, *SMALL, "--no-eval", flag, "-o", tmp_path / flag)["plan"]
        for flag in ("--stream", "--no-stream")
        if cli("cache", "clear")
    ]
    assert plans[0] == plans[1] != [{}, {}]


def test_a_format_without_windows_refuses_them_before_any_work(tiny, tmp_path):
    refusal = cli("compress", tiny, "--remove-cache", 0.5, "--context", 64, "--bits", 8, "-o", tmp_path / "o", status=2)
    assert "window" in refusal.output


def test_windows_are_chosen_on_human_text_that_no_default_task_reads(tiny, tmp_path):
    flags = {"remove_cache": 0.3, "context": 256, "samples": 1, "no_eval": True}
    usual = hs.compress_model(tiny, **flags, output=tmp_path / "usual").results
    assert usual["recipe"]["edits"][0]["text"] == "pydoc-end"
    assert hs.run(tmp_path / "usual/recipe.yaml", tiny, output=tmp_path / "again").results["plan"] == usual["plan"]
    assert (
        "text"
        not in hs.compress_model(tiny, **flags, calibration="self", output=tmp_path / "own").results["recipe"]["edits"][
            0
        ]
    )
    end = "".join(find_source("pydoc-end", "calibration").pieces(None))
    assert prose().index(end) > 5 * 16 * 1024
