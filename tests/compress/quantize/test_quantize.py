"""The quantize editor on live models, against the stock model and the files that it is saved as."""

import copy
import functools

import gguf
import pytest
import torch
from torch.testing import assert_close

import headshear as hs
from headshear.calibration import collecting as statistics
from headshear.calibration.calibrator import Calibrator
from headshear.calibration.passes import CalibrationPass
from headshear.compress.pruning.compensation import RidgeFit
from headshear.compress.quantize import finishing
from headshear.compress.quantize.batches import Batch
from headshear.formats.gguf.lattices import LATTICE_TYPES
from headshear.formats.gguf.reading import read_model, tensor_types
from headshear.models.anatomy import layer_settings, layers_of
from headshear.recipes.applying import history_of
from headshear.system.options import Compute

from llama_cpp import gguf_model, logit_error
from support import BLOCK_TYPES, CALIBRATION, FAMILIES, apply, logits, tiny_model, tiny_tokenizer

WRITTEN = ["llama", "mistral", "qwen2", "qwen3", "gpt_neox"]
DENSE = [family for family in FAMILIES if family != "mixtral"]
TWO_TYPES = ["Q4_0", "Q8_0"]
# Enough steps for finishing to pay.
MORE = CALIBRATION.model_copy(update={"samples": 32})


@functools.cache
def windows():
    return Calibrator(CALIBRATION, tiny_tokenizer(), Compute()).windows(tiny_model())


def divergence(original, edited):
    expected, found = (logits(model, windows()).float().log_softmax(-1) for model in (original, edited))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def found(model):
    return history_of(model).findings[-1]


def saved(model, folder):
    hs.save(model, tiny_tokenizer(), folder)
    [path] = folder.glob("*.gguf")
    return path


@pytest.mark.filterwarnings("ignore:.*none was rounded")
@pytest.mark.parametrize("family", DENSE)
def test_moving_scales_keeps_the_function_and_the_estimate_follows_the_divergence(family):
    """At 32 bits nothing is rounded, so any change would come from the scales that were moved."""
    model, original = gguf_model(family), gguf_model(family)
    options = {"tokenizer": tiny_tokenizer(), "calibration": CALIBRATION, "format": "compressed-tensors"}
    with hs.edited(model, [hs.Quantize(bits=32.0, types="W4G32")], **options):
        assert not all(map(torch.equal, model.parameters(), original.parameters()))
        assert divergence(original, model) < 1e-6
    with hs.edited(model, [hs.Quantize(bits=4.55, types="W4G32")], **options):
        assert 0.4 < divergence(original, model) / found(model)["estimated_kl_of_rounding"] < 2.5
    assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", WRITTEN)
def test_the_file_holds_the_live_model_and_gives_its_logits_in_llama_cpp(family, tmp_path):
    model = apply(gguf_model(family), hs.Quantize(bits=6.0, types=TWO_TYPES))
    path = saved(model, tmp_path)
    assert path.stat().st_size == found(model)["file_bytes"]
    assert 5.8 < found(model)["bits_per_weight"] <= 6
    # Bytes that are too few for any other step may go to leaving a small matrix as it is.
    types = {name: kind.replace("unrounded", "F16") for name, kind in found(model)["types"].items()}
    assert set(types.values()) - {"F16"} == set(TWO_TYPES)
    assert types.items() <= tensor_types(path).items()
    for name in (name for name, kind in types.items() if kind == "F16"):
        model.get_parameter(name).data = model.get_parameter(name).data.half().float()
    assert_close(logits(read_model(path, "cpu")), logits(model), atol=1e-4, rtol=0)
    assert logit_error(path, model) < 0.04


def test_every_size_is_kept_to_larger_is_better_and_only_the_first_is_measured(cache, monkeypatch):
    model, original, divergences = gguf_model(), gguf_model(), []
    for size in (94_000, 100_001, 115_000, 140_000):
        with hs.edited(model, [hs.Quantize(size=f"{size}B")], tokenizer=tiny_tokenizer(), calibration=CALIBRATION):
            assert 0.98 * size < found(model)["file_bytes"] <= size
            divergences.append(divergence(original, model))
        for module, name in ((Batch, "errors"), (statistics, "measure_hessians")):
            monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("worked out again"))
    assert divergences == sorted(divergences, reverse=True)


def test_feedback_and_allocation_beat_plain_rounding_to_one_type():
    original, plain, kind = gguf_model(), gguf_model(), gguf.GGMLQuantizationType.Q5_0
    for weight in (weight for weight in plain.parameters() if weight.ndim == 2):
        weight.data = torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.data.numpy(), kind), kind))
    assert divergence(original, apply(gguf_model(), hs.Quantize(bits=5.5))) < 0.5 * divergence(original, plain)


def test_wide_matrices_take_the_k_types(tmp_path):
    model = apply(
        wide_model(),
        hs.Quantize(bits=3.6, types="Q2_K,Q3_K,Q4_K,Q4_0"),
    )
    assert min(BLOCK_TYPES[name].bits for name in found(model)["types"].values()) < 3.6
    assert logit_error(saved(model, tmp_path), model) < 0.04


@pytest.mark.parametrize(("family", "may_differ"), [("llama", True), ("qwen2", False)])
def test_below_the_floor_mlps_narrow_and_the_stated_least_is_the_least(family, may_differ, tmp_path):
    def model():
        return gguf_model(family, intermediate_size=256)

    with pytest.raises(hs.InputError, match=r"least is .* by rounding, or .* with `narrow`") as refusal:
        apply(model(), hs.Quantize(size="10kB", types=TWO_TYPES))
    floor, least = (float(word.removesuffix("kB")) for word in str(refusal.value).split()[2:] if "kB" in word)
    with pytest.raises(hs.InputError, match="least is"):
        apply(model(), hs.Quantize(size=f"{least - 0.1:.2f}kB", types=TWO_TYPES, narrow=True))
    for size in (least, round(floor - 3.5, 1)):
        edited = apply(model(), hs.Quantize(size=f"{size}kB", types=TWO_TYPES, narrow=True))
        path = saved(edited, tmp_path / str(size))
        assert path.stat().st_size <= 1000 * size
        assert edited.num_parameters() < model().num_parameters()
        assert logit_error(path, edited) < 0.04
    assert any(layer_settings(edited)) == may_differ


@pytest.mark.filterwarnings("ignore:Recovery did not bring")
def test_earlier_edits_and_their_recovery_travel(tmp_path):
    edits = (hs.Rope(band="low", angle=0.5, gain=1.5), hs.MlpWidth(width=64), hs.Quantize(bits=8.5, types="Q8_0"))
    model = apply(gguf_model(), *edits, recover=hs.Recover(steps=2))
    assert [step["type"] for step in history_of(model).findings] == ["rope", "mlp_width", "recover", "quantize"]
    assert logit_error(saved(model, tmp_path), model) < 0.04


@pytest.mark.parametrize(
    ("edits", "options", "message"),
    [
        ([hs.TopN(n=2), hs.Quantize(bits=5.0)], {}, r"edits\[0\] \(top_n\)"),
        ([hs.LowRank(), hs.Quantize(bits=5.0)], {}, r"edits\[0\] \(low_rank\)"),
        ([hs.Rope(angle=0.5, layers=0), hs.Quantize(bits=5.0)], {}, r"edits\[0\] \(rope\)"),
        ([hs.LowRank(), hs.Quantize(bits=5.0)], {"format": "compressed-tensors"}, "--custom-code"),
        ([hs.Quantize(bits=5.0), hs.TopN(n=2)], {}, "last edit"),
        ([hs.TopN(n=2)], {"format": "gguf"}, "--size or --bits"),
        ([hs.Quantize(bits=5.0, types="W4G32")], {}, "gguf has no W4G32"),
        ([hs.Quantize(bits=5.0, types="Q4_K")], {}, "multiple of 256"),
        ([hs.Quantize(bits=4.0)], {}, r"least is 4\.51? bits"),
        ([hs.Quantize(bits=5.0)], {"custom_code": True}, "option of format compressed-tensors"),
        ([hs.Quantize(bits=5.0)], {"recover": hs.Recover()}, "no edits to recover"),
    ],
)
def test_what_cannot_be_held_is_refused_before_any_work(edits, options, message, monkeypatch):
    monkeypatch.setattr(Calibrator, "windows", lambda *_: pytest.fail("began to calibrate"))
    with pytest.raises(hs.InputError, match=message):
        apply(gguf_model(), *edits, **options)


def test_a_quantised_model_takes_no_further_change(tmp_path):
    model = apply(gguf_model(), hs.Quantize(bits=6.0, types=TWO_TYPES))
    with pytest.raises(hs.InputError, match="Quantise last"):
        apply(copy.copy(model), hs.Rope(gain=2.0))
    wordy = tiny_tokenizer()
    wordy.chat_template += "words" * 100
    with pytest.raises(hs.InputError, match="were planned to take"):
        hs.save(model, wordy, tmp_path / "out")
    with pytest.raises(hs.InputError, match="only be scored or saved"):
        hs.export(model, tokenizer=wordy, output=tmp_path / "out")
    model.lm_head.weight.data *= 2
    with pytest.raises(hs.InputError, match=r"lm_head\.weight has changed"):
        saved(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def wide_model():
    return gguf_model(hidden_size=256, head_dim=64, num_hidden_layers=1, intermediate_size=256)


@pytest.mark.parametrize("kind", LATTICE_TYPES, ids=lambda kind: kind.name)
def test_a_lattice_type_gives_our_logits_in_llama_cpp(kind, tmp_path):
    model = apply(wide_model(), hs.Quantize(types=kind.name, finish=False))
    path = saved(model, tmp_path)
    assert set(found(model)["types"].values()) == {kind.name}
    assert_close(logits(read_model(path, "cpu")), logits(model), atol=1e-4, rtol=0)
    assert logit_error(path, model) < 0.04


def test_finishing_lowers_the_divergence_and_is_in_the_file(tmp_path):
    plain, model = (apply(wide_model(), hs.Quantize(types="Q2_K", finish=on), calibration=MORE) for on in (False, True))
    assert found(model)["held_out_kl"] < found(model)["held_out_kl_before_finishing"]
    assert divergence(wide_model(), model) < divergence(wide_model(), plain)
    assert "held_out_kl" not in found(plain)
    assert_close(logits(read_model(saved(model, tmp_path), "cpu")), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "olmo2"])
def test_compensation_alone_lowers_the_divergence_by_rounding_mlp_outputs_anew(family, cache, monkeypatch):
    monkeypatch.setattr(finishing, "_RATE", 0.0)
    monkeypatch.setattr(finishing, "MOST_BITS", 5)
    monkeypatch.setattr(finishing, "_VERSION", "no factors")
    options = {"calibration": CALIBRATION.model_copy(update={"samples": 128}), "format": "compressed-tensors"}
    plain, model = (apply(gguf_model(family), hs.Quantize(types="W4G32", finish=on), **options) for on in (False, True))
    before = plain.state_dict()
    changed = [name for name, values in model.state_dict().items() if not values.equal(before[name])]
    assert [model.get_parameter(name) for name in changed] == [layer.mlp_output.weight for layer in layers_of(model)]
    assert divergence(gguf_model(family), model) < divergence(gguf_model(family), plain)


def test_finishing_that_does_not_pay_is_dropped(cache, monkeypatch):
    monkeypatch.setattr(RidgeFit, "solve", lambda fit: torch.ones_like(fit.cross.T))
    monkeypatch.setattr(finishing, "_RATE", 3.0)
    monkeypatch.setattr(finishing, "_VERSION", "too fast")
    plain, model = (apply(wide_model(), hs.Quantize(types="Q2_K", finish=on)) for on in (False, True))
    assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_finishing_a_layer_at_a_time_gives_the_same_factors(cache, monkeypatch):
    results = []
    for by_layer in (False, True):
        monkeypatch.setattr(CalibrationPass, "by_layer", by_layer)
        monkeypatch.setattr(finishing, "_VERSION", f"by layer: {by_layer}")
        results.append(apply(wide_model(), hs.Quantize(types="Q2_K"), calibration=MORE))
    assert found(results[0])["held_out_kl"] < found(results[0])["held_out_kl_before_finishing"]
    assert_close(*map(logits, results), atol=1e-2, rtol=0)


def test_a_large_16_bit_model_is_finished_in_float32_as_a_small_one_is(cache, monkeypatch):
    """Its output layer is cast a tile at a time."""
    results = []
    for share in (1.0, 0.0):
        monkeypatch.setattr("headshear.system.disk_cache.mapped._LARGE_SHARE", share)
        monkeypatch.setattr("headshear.execution.readout.CPU_TILE_TOKENS", 150)
        monkeypatch.setattr(finishing, "_VERSION", f"large from {share}")
        results.append(found(apply(wide_model().bfloat16(), hs.Quantize(types="Q2_K"), dtype="float32")))
    assert results[1]["held_out_kl"] < results[1]["held_out_kl_before_finishing"]
    assert results[1]["held_out_kl"] == pytest.approx(results[0]["held_out_kl"], rel=0.01)


def test_experts_take_lattice_types_in_llama_cpp(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    model = apply(gguf_model("qwen3_moe", **sizes), hs.Quantize(types="IQ2_S"))
    assert set(found(model)["types"].values()) == {"IQ2_S"}
    assert logit_error(saved(model, tmp_path), model) < 0.06
