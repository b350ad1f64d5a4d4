"""What every edit promises on every family."""

import copy
import functools
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import headshear as hs
from headshear.execution.logits import token_losses
from headshear.execution.readout import OutputLayer, OwnLogits
from headshear.runtime.families import stock_class
from headshear.system.options import Compute

from support import CALIBRATION, TYPES, apply, logits, python_without_headshear, tiny_model, tiny_tokenizer, tokens

pytestmark = pytest.mark.filterwarnings("ignore:This model's mixtures of experts stay untouched")

# One type for each obstacle takes every edit, and the others take these three.
FULL = ("llama", "gpt_neox", "qwen3_moe", "granitemoehybrid", "glm4", "smollm3", "ministral3", "qwen3_vl")
FULL += ("qwen3_5", "gemma4", "gpt_oss")
SHORT = ("stacked", "whole-model", "window")
# The first two layers that have attention and RoPE, or the only one.
PLACES = dict.fromkeys(("granitemoehybrid", "smollm3", "exaone4", "lfm2", "qwen3_next", "qwen3_5"), (1, 1))
PLACES["nemotron_h"] = 1, 1


def strong(first, second):
    return {
        "fisher": [hs.LowRank(remove=0.6)],
        "whole-model": [hs.LowRank(targets="all", remove_total=0.04)],
        "whitened": [hs.LowRank(method="whitened", targets="attention", remove=0.4)],
        "svd": [hs.LowRank(method="svd", remove=0.4)],
        "power": [hs.LowRank(method="power", threshold=0.5)],
        "mlp-width": [hs.MlpWidth(width=24, layers=1)],
        "rope-everywhere": [hs.Rope(band="high", angle=0.0, gain=2.0)],
        "rope-by-head": [hs.Rope(band="0-1", angle=0.3, layers=first), hs.Rope(band="high", gain=3.0, heads=1)],
        "rope-by-group": [hs.Rope(band="0-1", angle=0.3, heads="0-1")],
        "top-n": [hs.TopN(n=3)],
        "top-n-by-head": [
            hs.TopN(n=2, ranking="contribution", renormalize=True, heads="0,3", layers=first),
            hs.TopN(n=3, ranking="positional", heads=f"L{first}H3,L{second}H1"),
        ],
        "top-n-random": [hs.TopN(n=3, ranking="random", seed=5)],
        "by-hand": [
            hs.LowRank(rank=4, targets="q"),
            hs.Rope(band="0-1", angle=[0.3, 0.6], gain=[2.0, 0.5]),
            hs.TopN(mass=0.7, mean_value=True),
        ],
        # Its N is the length of the prompt that is read with a cache, so that reading it densely changes nothing.
        "fast-decode": [hs.TopN(n=9, fast_decode=True)],
        "window": [hs.Window(size=4, sinks=2)],
        "window-stacked": [
            hs.LowRank(remove=0.3, method="svd"),
            hs.Window(remove=0.05, context=32, samples=1),
            hs.Window(size=5, sinks=1, layers=first),
            hs.TopN(n=3, ranking="random", heads=1),
        ],
        "stacked": [
            hs.LowRank(remove=0.5),
            hs.Rope(band="high", angle=0.5, gain=1.5, layers=second),
            hs.TopN(n=4, renormalize=True),
        ],
        "stacked-in-reverse": [hs.TopN(n=4), hs.Rope(band="high", angle=0.5, gain=1.5), hs.LowRank(remove=0.5)],
    }


def neutral(first, second):
    return {
        "low-rank": [hs.LowRank(remove=0.0)],
        "power": [hs.LowRank(method="power", threshold=1.0)],
        "mlp-width": [hs.MlpWidth(width=64)],
        "rope": [hs.Rope(band="low", gain=1.0)],
        "rope-there-and-back": [hs.Rope(angle=0.5, gain=2.0, layers=first), hs.Rope(angle=2.0, gain=0.5, layers=first)],
        "rope-as-longrope": [hs.Rope(angle=0.25), hs.Rope(angle=4.0)],
        "top-n": [hs.TopN(n=20, layers=first), hs.TopN(n=99, heads=1, layers=second)],
        "top-p": [hs.TopN(mass=1.0, mean_value=True), hs.TopN(n=20, fast_decode=True, heads="0-1", layers=first)],
        "window": [hs.Window(size=17, sinks=3)],
        "stacked": [hs.LowRank(remove=0.0), hs.Rope(angle=0.5), hs.Rope(angle=2.0), hs.TopN(n=20, renormalize=True)],
    }


REFUSED = {
    ("qwen3_moe", "mlp-width"): "experts, which are not narrowed",
    ("gpt_oss", "mlp-width"): "experts, which are not narrowed",
    ("qwen3_5", "power"): "layer 1 gates",
    ("gemma4", "power"): "heads of one shape",
}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def edits(kind, family, name):
    listed = kind(*PLACES.get(family, (0, 1)))[name]
    # Its attention has no RoPE at all.
    return [edit for edit in listed if family != "nemotron_h" or edit.type != "rope"]


def crossed(kind):
    pairs = [(family, name) for family in TYPES for name in kind(0, 1) if family in FULL or name in SHORT]
    # Its decoder passes no keywords on to its layers.
    pairs += [("stablelm", name) for name in kind(0, 1) if name == "fast-decode"]
    return [pair for pair in pairs if pair not in REFUSED]


every_strong_edit = pytest.mark.parametrize(("family", "name"), crossed(strong))


@functools.cache
def original(family):
    return tiny_model(family)


@functools.cache
def edited(family, name):
    return apply(copy.deepcopy(original(family)), *edits(strong, family, name))


@pytest.mark.parametrize(("family", "name"), crossed(neutral))
@pytest.mark.filterwarnings("ignore:No head's effective rank")
def test_neutral_is_identity(family, name):
    model = apply(copy.deepcopy(original(family)), *edits(neutral, family, name))
    assert_close(logits(model), logits(original(family)), **CLOSE)


@pytest.mark.parametrize(("family", "name"), REFUSED)
def test_what_cannot_work_is_refused_with_the_reason(family, name):
    with pytest.raises(hs.InputError, match=REFUSED[family, name]):
        edited(family, name)


@pytest.mark.parametrize("family", TYPES)
def test_our_loss_is_the_models_own(family):
    model = edited(family, "stacked")
    own = torch.nn.functional.cross_entropy(logits(model)[:, :-1].mT, tokens()[:, 1:], reduction="none")
    assert not isinstance(OutputLayer.of(model), OwnLogits)
    assert_close(token_losses(model, tokens(), Compute()), own, **CLOSE)


@every_strong_edit
def test_strong_moves_the_logits_and_undo_is_exact(family, name):
    model = copy.deepcopy(original(family))
    before, weights, config = logits(model), copy.deepcopy(model.state_dict()), model.config.to_dict()
    with hs.edited(model, edits(strong, family, name), tokenizer=tiny_tokenizer(), calibration=CALIBRATION):
        assert (logits(model) - before).abs().max() > 0.02
    assert torch.equal(logits(model), before)
    assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.config.to_dict() == config
    assert type(model) is stock_class(family)
    assert all(parameter.requires_grad for parameter in model.parameters())


@every_strong_edit
def test_the_future_cannot_reach_the_past(family, name):
    changed = tokens()
    changed[:, 12:] = tokens(seed=1)[:, 12:]
    assert_close(logits(edited(family, name), changed)[:, :12], logits(edited(family, name))[:, :12], **CLOSE)


@pytest.mark.parametrize(
    ("family", "name", "cache"),
    [(*pair, "dynamic") for pair in crossed(strong)]
    # A static cache cannot hold windows, and raises.
    + [
        (f, name, "static")
        for f, name in crossed(strong)
        if (f in FULL[:2] and "window" not in name) or name == "stacked"
    ],
)
def test_cached_equals_uncached(family, name, cache):
    model, prompt = edited(family, name), tokens(length=9)
    run = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=4,
        eos_token_id=None,
        suppress_tokens=[0, 1],
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert_close(torch.stack(run.logits, 1), logits(model, run.sequences)[:, 8:-1], **CLOSE)


@pytest.mark.parametrize("name", ["top-n", "window", "rope-by-head"])
def test_layers_that_share_keys_may_be_given_the_last_tokens_alone(name):
    model = edited("gemma4", name)
    assert_close(logits(model, logits_to_keep=3), logits(model)[:, -3:], **CLOSE)


@every_strong_edit
def test_padded_equals_single(family, name):
    model, row, padding = edited(family, name), tokens(1, 14)[0], torch.ones(6, dtype=torch.long)
    batch = torch.stack([torch.cat([padding, row]), torch.cat([row, padding])])
    mask = (batch != 1).long()
    padded = logits(model, batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0))
    assert padded.isfinite().all()
    assert_close(torch.stack([padded[0, 6:], padded[1, :14]]), logits(model, row.expand(2, -1)), **CLOSE)


@every_strong_edit
def test_reloaded_equals_saved(family, name, tmp_path):
    edited(family, name).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_close(logits(hs.load(tmp_path, device="cpu")[0]), logits(edited(family, name)), atol=1e-6, rtol=0)


def tempered(family):
    """Gemma 4 leaves the scale of its scores to its norms. Random ones put even the stock model 5% off."""
    model = tiny_model(family, torch.bfloat16)
    for name, weight in model.named_parameters():
        if family == "gemma4" and name.endswith("q_norm.weight"):
            weight.data *= len(weight) ** -0.5
    return model


def rounding_errors(model):
    """Of bfloat16 logits, as shares of float32's: over all tokens, and of the median token."""
    narrow = logits(model).float()
    wide = logits(model.float())
    return (narrow - wide).norm() / wide.norm(), ((narrow - wide).norm(dim=-1) / wide.norm(dim=-1)).median()


@pytest.mark.parametrize("family", FULL)
def test_bfloat16_stays_close_to_float32(family):
    rope = hs.Rope(angle=0.5, gain=1.2, layers=PLACES.get(family, (0,))[0])
    model = apply(tempered(family), hs.LowRank(targets="attention", remove=0.3), rope, hs.TopN(n=12))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    overall, typical = rounding_errors(model)
    assert overall < 0.08
    assert typical < 1.5 * rounding_errors(tempered(family))[1]


LOAD_ELSEWHERE = """
import pathlib, torch
from transformers import AutoModel, AutoModelForCausalLM
folders = sorted(pathlib.Path(sys.argv[1]).iterdir())
for folder in folders:
    tokens, expected = torch.load(folder / "expected.pt")
    model, info = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-6, rtol=0)
    base = AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert type(base).__name__ == f"Headshear{type(model.base_model).__name__}"
    torch.testing.assert_close(base(tokens)[0], model.base_model(tokens)[0], atol=1e-6, rtol=0)
    model.save_pretrained(folder / "again")
    again = AutoModelForCausalLM.from_pretrained(folder / "again", trust_remote_code=True, device_map="auto")
    torch.testing.assert_close(again(tokens.to(again.device)).logits.cpu(), expected, atol=1e-4, rtol=0)
print(len(folders))
"""


def test_every_family_loads_and_saves_again_without_headshear(tmp_path):
    # There AutoModel loses the weights of an unedited gemma4 or qwen3_5, and nemotron_h is skipped.
    pairs = [(family, "stacked") for family in TYPES]
    pairs += [
        (family, name) for family in FULL[:2] for name in ("whole-model", "power", "window-stacked", "fast-decode")
    ]
    for family, name in pairs:
        edited(family, name).save_pretrained(tmp_path / "made" / f"{family}-{name}")
        torch.save((tokens(), logits(edited(family, name))), tmp_path / "made" / f"{family}-{name}" / "expected.pt")
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert int(python_without_headshear(LOAD_ELSEWHERE, moved)) == len(pairs)


def test_a_buffer_that_a_parent_module_fills_is_filled_on_loading(tmp_path):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "num_key_value_heads": 2}
    model = apply(tiny_model("falcon_h1", **sizes, ssm_multipliers=[2.0, 3.0, 0.5, 1.5, 0.7]), hs.LowRank(method="svd"))
    hs.save(model, tiny_tokenizer(), tmp_path / "out")
    assert_close(logits(hs.load(tmp_path / "out", device="cpu")[0]), logits(model), atol=1e-6, rtol=0)


def test_two_threads_give_one_threads_model(tmp_path, monkeypatch):
    """Only with several threads do float32 products take the convolution route, as they do with AVX-512."""
    convolve, made = Mock(wraps=torch.nn.functional.conv2d), []
    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve)
    monkeypatch.setattr("headshear.execution.cpu_kernels.has_wide_vectors", lambda: True)
    try:
        for threads in (1, 2):
            assert not convolve.called
            torch.set_num_threads(threads)
            monkeypatch.setenv("HEADSHEAR_CACHE", str(tmp_path / str(threads)))
            model = apply(tiny_model(), hs.LowRank(targets="all", remove=0.2))
            made.append((model.config.headshear, logits(model), hs.perplexity(model, tiny_tokenizer(), samples=2)))
    finally:
        torch.set_num_threads(1)
    assert convolve.called
    assert made[0][0] == made[1][0]
    assert_close(made[0][1], made[1][1], atol=2e-3, rtol=0)
    assert made[0][2] == pytest.approx(made[1][2], rel=1e-4)
