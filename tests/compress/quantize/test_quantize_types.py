"""Every type is quantised, experts included, and the files give the live model in the runtimes that read them."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import headshear as hs
from headshear.calibration.collecting import measure_hessians
from headshear.calibration.experts import expert_hessians
from headshear.compress.quantize import finishing, quantizer
from headshear.compress.quantize.compensation import with_compensation
from headshear.formats.compressed_tensors.format import CompressedTensors
from headshear.formats.gguf.reading import read_model
from headshear.formats.registry import find_files
from headshear.models import MLP, installed, layers_of
from headshear.models.experts import all_experts, as_parameter, as_rows
from headshear.recipes.applying import history_of
from headshear.runtime.families import stock_class
from headshear.system.options import Compute

from llama_cpp import gguf_model, logit_error
from support import CALIBRATION, FAMILIES, TYPES, apply, logits, prose, tiny_model, tiny_tokenizer, tokens

WIDE = {"hidden_size": 64, "intermediate_size": 64}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
OVERRIDES = {"qwen2_5_vl": {"rope_parameters": THREE_AXES}, "qwen3_vl": {"head_dim": 16, "rope_parameters": THREE_AXES}}
# Their files keep experts in stacks.
STACKED = ("gpt_oss",)
TEXT = tokens(8, 48, seed=3)


def divergences(original, edited, text=TEXT):
    expected, found = (logits(model, text).double().log_softmax(-1) for model in (original, edited))
    return (expected.exp() * (expected - found)).sum(-1)


def divergence(original, edited, text=TEXT):
    return float(divergences(original, edited, text).mean())


def found(model):
    return history_of(model).findings[-1]


@pytest.mark.filterwarnings("ignore:No allowed block type fits", "ignore:Calibration sent no token")
@pytest.mark.parametrize("family", ["mixtral", *(family for family in TYPES if family not in FAMILIES)])
def test_every_type_is_rounded_and_loads_in_transformers(family, tmp_path):
    original = tiny_model(family, **WIDE | OVERRIDES.get(family, {}))
    model, own_code = copy.deepcopy(original), family in STACKED
    options = {"format": "compressed-tensors"} | ({"custom_code": True} if own_code else {})
    options |= {"tokenizer": tiny_tokenizer(), "calibration": CALIBRATION.model_copy(update={"samples": 8})}
    # At 32 bits nothing is rounded, and the scales that were moved between modules must cancel.
    with (
        pytest.warns(hs.HeadshearWarning, match="none was rounded"),
        hs.edited(model, [hs.Quantize(bits=32.0, types="W8G32")], **options),
    ):
        assert divergence(original, model, tokens()) < 1e-6
    apply(model, hs.Quantize(types="W8G32"), **options)
    plain = copy.deepcopy(original)
    for name in (name for name, kind in found(model)["types"].items() if kind == "W8G32"):
        groups = as_rows(plain, name).unflatten(1, (-1, 32))
        steps = groups.abs().amax(-1, keepdim=True).clamp_min(1e-9) / 127
        plain.get_parameter(name).data = as_parameter(plain, name, ((groups / steps).round() * steps).flatten(1))
    # Position by position, since one token that is routed elsewhere would decide a mean.
    assert 0 < divergences(original, model).median() < 1.25 * divergences(original, plain).median()
    stacks = [name for name, values in model.named_parameters() if "experts" in name and values.ndim == 3]
    assert {found(model)["types"][name] for name in stacks} <= {"W8G32"}

    hs.save(model, tiny_tokenizer(), tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").stat().st_size == found(model)["file_bytes"]
    assert not any(
        values.ndim == 3 for key, values in load_file(tmp_path / "out/model.safetensors").items() if "expert" in key
    )
    theirs = (AutoModelForCausalLM if own_code else stock_class(family)).from_pretrained(
        tmp_path / "out", **{"trust_remote_code": True} if own_code else {}
    )
    for loaded in (theirs, CompressedTensors.read_model(find_files(tmp_path / "out")[1], "cpu")):
        assert_close(logits(loaded), logits(model), atol=2e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:No allowed block type fits", "ignore:Calibration sent no token")
@pytest.mark.parametrize("family", TYPES)
def test_compensation_keeps_every_type_near_its_original(family, monkeypatch):
    """Finishing would drop a result that has lost a scale or a gain, and so hide the mistake."""
    original, results = tiny_model(family, **WIDE | OVERRIDES.get(family, {})), []

    def both(quantized, quantizer, _):
        for either in (quantized, with_compensation(quantized, quantizer, quantizer.key)):
            with installed(either.model, either.expanded()):
                results.append(divergences(original, either.model).median())
        return quantized

    monkeypatch.setattr(finishing, "MOST_BITS", 32)
    monkeypatch.setattr(finishing, "finished", both)
    options = {"format": "compressed-tensors"} | ({"custom_code": True} if family in STACKED else {})
    apply(copy.deepcopy(original), hs.Quantize(types="W8G32"), **options)
    assert (results[1] != results[0]) == any(layer.has(MLP) for layer in layers_of(original))
    assert results[1] < 1.5 * results[0]


def test_stacked_experts_need_custom_code():
    with pytest.raises(hs.InputError, match=r"keeps its experts in stacks.*--custom-code"):
        apply(tiny_model("gpt_oss", **WIDE), hs.Quantize(bits=5), format="compressed-tensors")


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe", "granitemoehybrid"])
def test_llama_cpp_gives_the_logits_of_the_rounded_model(family, tmp_path):
    model = apply(gguf_model(family), hs.Quantize(bits=6.0, types=["Q4_0", "Q8_0"]))
    hs.save(model, tiny_tokenizer(), tmp_path / "out")
    [path] = (tmp_path / "out").glob("*.gguf")
    assert path.stat().st_size == found(model)["file_bytes"]
    assert 5.5 < found(model)["bits_per_weight"] <= 6
    assert_close(logits(read_model(path, "cpu")), logits(model), atol=1e-4, rtol=0)
    assert logit_error(path, model) < 0.06


def routed_in(model, experts):
    site = f"{experts.layer.index}.{experts.path}"
    return dict(measure_hessians(model, [site], TEXT, Compute(), with_gradients=True))[site]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_an_experts_moments_are_those_of_its_own_tokens(family, monkeypatch):
    """Against the same experts as linear modules, whose inputs and gradients autograd shows."""
    monkeypatch.setattr("headshear.calibration.experts._GENERAL_SHARE", 1e-9)
    model = tiny_model(family)
    experts = all_experts(model)[0]
    routed, apart, seen = routed_in(model, experts), experts.apart(), {}
    for module in (*apart.first, *apart.second):
        module.register_forward_hook(lambda own, args, output: seen.update({own: (args[0], output)}))
    states, gradients, chosen, shares = (
        routed[key].flatten(0, 1) for key in ("states", "gradients", "chosen", "shares")
    )
    total = (apart(states.float(), chosen, shares) * gradients.float()).sum()
    for *modules, pair in zip(
        apart.first, apart.second, expert_hessians(experts, routed, torch.device("cpu")), strict=True
    ):
        for module, hessians in zip(modules, pair, strict=True):
            inputs, output = seen[module]
            (gradient,) = torch.autograd.grad(total, output, retain_graph=True)
            sizes = inputs.norm(dim=-1)
            stated, true = (
                hessians["gradients"] * hessians["inputs"].trace(),
                sizes.square() @ gradient.square() / TEXT.numel(),
            )
            # The windows' first tokens count at no more than the mean token's size.
            assert (stated - true).norm() < 0.1 * true.norm()
            wanted = (inputs.T * gradient.norm(dim=-1) / sizes) @ inputs
            whole = hessians["inputs"] + hessians["sinks"].T @ hessians["sinks"]
            # The windows' first tokens count for a little more.
            assert (whole / whole.norm() - wanted / wanted.norm()).norm() < 0.1


def test_each_experts_own_moments_beat_anothers(cache, monkeypatch):
    original, edit, losses = gguf_model("qwen3_moe"), hs.Quantize(bits=4.5, types="Q4_0"), []
    text = torch.tensor(tiny_tokenizer()(prose()[-4000:])["input_ids"][:240]).view(5, 48)
    for version in (101, 102):
        monkeypatch.setattr(quantizer, "_VERSION", version)
        model = apply(copy.deepcopy(original), edit, calibration=CALIBRATION.model_copy(update={"samples": 32}))
        for name, values in original.named_parameters():
            if values.ndim < 3:
                model.get_parameter(name).data = values.data
        losses.append(divergence(original, model, text))
        monkeypatch.setattr(quantizer, "expert_hessians", lambda *given: reversed([*expert_hessians(*given)]))
    assert losses[0] < 0.9 * losses[1]


def test_an_expert_that_no_token_reached_is_rounded_as_well_as_plain_rounding_does():
    original = tiny_model("glm4_moe", **WIDE)
    mlp = original.model.layers[1].mlp
    mlp.gate.e_score_correction_bias[2] = -100
    model = copy.deepcopy(original)
    with pytest.warns(hs.HeadshearWarning, match="no token to 1 of the experts"):
        apply(model, hs.Quantize(bits=4.55, types="W4G32"), format="compressed-tensors")
    assert found(model)["unreached_experts"] == 1

    inputs = []
    with mlp.experts.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        logits(original, TEXT)
    plain = copy.deepcopy(mlp.experts)
    for stack in (plain.gate_up_proj, plain.down_proj):
        groups = stack.data.unflatten(-1, (-1, 32))
        steps = groups.abs().amax(-1, keepdim=True) / 7
        stack.data = ((groups / steps).round() * steps).flatten(-2)
    routing = torch.full((len(inputs[0]), 1), 2), torch.ones(len(inputs[0]), 1)
    wanted, ours, theirs = (own(inputs[0], *routing) for own in (mlp.experts, model.model.layers[1].mlp.experts, plain))
    assert 0 < (ours - wanted).norm() < (theirs - wanted).norm()
