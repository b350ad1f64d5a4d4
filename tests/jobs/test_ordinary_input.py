"""Models and requests that are a little unusual, and mean something all the same."""

import copy
import json

import pytest
import torch

import headshear as hs
from headshear.data.turns import Turns
from headshear.evaluate.tasks.reasoning import reasoning_closer
from headshear.formats.gguf.reading import tensor_types
from headshear.recipes.catalogue import shipped_recipes
from headshear.system.sizes import parse_size

from llama_cpp import gguf_model, save_gguf_model
from support import CHAT_TEMPLATE, apply, cli, logits, save_tiny, tiny_tokenizer

SMALL = {"calibration": "pydoc", "samples": 16, "seq_len": 64, "mix_share": 0, "no_eval": True}


def with_template(template):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("edit", [hs.Quantize(bits=8.5), hs.LowRank(targets="all", remove=0.1)], ids=["round", "cut"])
@pytest.mark.parametrize("zeroed", [["o_proj"], ["down_proj"], ["o_proj", "down_proj"], ["v_proj", "up_proj"]], ids=str)
def test_a_matrix_of_zeros_is_compressed_like_any_other(zeroed, edit):
    model = gguf_model(attention_bias=False, mlp_bias=False)
    for name, module in model.model.layers[1].named_modules():
        if name.endswith(tuple(zeroed)):
            module.weight.data.zero_()
    before = logits(model).log_softmax(-1)
    assert (logits(apply(model, edit)).log_softmax(-1) - before).abs().mean() < 0.03


def test_a_nan_that_no_token_reaches_is_named():
    (model := gguf_model()).model.embed_tokens.weight.data[1, 3] = torch.nan
    with pytest.raises(hs.InputError, match=r"row 1 of model\.embed_tokens\.weight holds NaN"):
        apply(model, hs.Quantize(bits=8.5))


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no reasoning') if messages[1:] }}" + CHAT_TEMPLATE,
        "<user>{{ messages[-1].content }}<assistant>",
    ],
)
def test_a_template_of_single_turns_is_sampled_so(template):
    tokenizer = with_template(template)
    assert Turns.of(tokenizer, "") == Turns("<user>", "<assistant>", f"{tokenizer.eos_token}<user>")
    model = apply(
        gguf_model(), hs.LowRank(), tokenizer=tokenizer, calibration=hs.Calibration(text="mix", samples=4, seq_len=64)
    )
    assert model.num_parameters() < gguf_model().num_parameters()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("thought", ["<|channel>thought\n<channel|>", "<think>\n\n</think>\n\n"])
def test_a_thought_that_the_template_closes_needs_nothing(thought):
    assert reasoning_closer(with_template(CHAT_TEMPLATE + thought)) == ""


@pytest.mark.parametrize(
    ("text", "size"), [("4g", 4 * 10**9), ("92M", 92 * 10**6), (".5GB", 5 * 10**8), ("1Gi", 2**30)]
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (("--size", "85MB", "--size", "105MB"), "--size was given twice"),
        (("--stream", "--no-stream"), "given twice"),
        (("--set", "chat.limit=1", "--set", "chat.limit=2"), "set twice"),
        (("--types", "q4_k_m"), "block type Q4_K"),
        (("--types", "Q4_0,Q8_0"), "there is no budget"),
        (("--remove-cache", 0.5, "--context", 2**20), "trained on 256 tokens"),
        (("--seq-len", 2**16), "trained on 256 tokens"),
        (("--bits", 4), "--prune"),
    ],
)
def test_a_slip_is_refused_at_once_with_its_reason(flags, told, tmp_path):
    assert told in cli("compress", save_gguf_model(tmp_path), "--dry-run", *flags, status=2).stderr


def test_a_single_type_needs_no_budget_and_a_format_no_letter_case(tmp_path):
    hs.compress_model(save_gguf_model(tmp_path / "m"), types="q8_0", format="GGUF", **SMALL, output=tmp_path / "out")
    assert set(tensor_types(next((tmp_path / "out").glob("*.gguf"))).values()) == {"Q8_0"}


def test_a_size_removes_neurons_only_when_asked_and_the_card_says_so(tmp_path):
    source = save_gguf_model(tmp_path / "source")
    for prune, bits in ((False, 4.55), (True, 4.0)):
        result = hs.compress_model(source, bits=bits, prune=prune, **SMALL, output=(out := tmp_path / str(prune)))
        assert (result.results["savings"]["parameters"]["share_removed"] > 0) == prune
        assert ("pruned" in (out / "README.md").read_text()) == prune


def test_a_smaller_disk_cache_gives_the_same_file(tmp_path, monkeypatch):
    source = save_gguf_model(tmp_path / "m")
    for limit in ("100", "0.0001"):
        monkeypatch.setenv("HEADSHEAR_CACHE", str(tmp_path / f"cache-{limit}"))
        monkeypatch.setenv("HEADSHEAR_CACHE_GB", limit)
        hs.compress_model(source, bits=6, **SMALL, output=tmp_path / limit)
    roomy, tight = (file.read_bytes() for file in tmp_path.glob("*/*.gguf"))
    assert roomy == tight


def test_samples_are_drawn_again_once_the_stops_change(tmp_path, monkeypatch):
    def edited(cache, stops):
        monkeypatch.setenv("HEADSHEAR_CACHE", str(tmp_path / cache))
        (model := gguf_model()).generation_config.eos_token_id = stops
        return logits(apply(model, hs.LowRank(), calibration=hs.Calibration(text="mix", samples=4, seq_len=64)))

    earlier, many = edited("used", 0), list(range(100))
    assert torch.equal(edited("used", many), edited("empty", many))
    assert not torch.equal(edited("empty", many), earlier)


def test_a_rope_edit_that_would_change_nothing_is_an_error():
    with pytest.raises(ValueError, match="Give `angle`, such as"):
        hs.Rope(band="low")


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name != "sizes"])
def test_a_shipped_recipe_fits_another_model(name, tmp_path):
    source = save_tiny(
        tmp_path / "model",
        "gpt_neox",
        hidden_size=128,
        intermediate_size=512,
        num_attention_heads=2,
        max_position_embeddings=8192,
    )
    assert "Dry run" in cli("run", name, "--model", source, "--dry-run", "--no-eval").stdout


def test_a_sweep_may_supply_the_angle_and_names_trials_by_all_that_differs(tiny, tmp_path):
    edits = [{"type": "rope", "band": "low"}, {"type": "low_rank", "method": "power", "threshold": 0.5}]
    recipe = {"edits": edits, "sweep": {"edits.0.angle": [0.5], "edits.1.count_bias": [True, False]}}
    recipe |= {"calibration": {"text": "pydoc", "samples": 2, "seq_len": 32}}
    hs.sweep(
        recipe | {"evaluate": [{"task": "perplexity", "samples": 2, "seq_len": 32}]}, tiny, output=tmp_path / "out"
    )
    names = [trial["name"] for trial in json.loads((tmp_path / "out" / "results.json").read_text())["trials"]]
    assert names == ["unedited", "angle 0.5, count_bias", "angle 0.5, no count_bias"]
