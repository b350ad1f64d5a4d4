"""mlx-lm itself is the judge, of what we write and of what we read."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headshear as hs
from headshear.checkpoints.origin import Origin
from headshear.formats.mlx.format import Mlx
from headshear.formats.mlx.tensors import AFFINE_TYPES, code_bits, unpacked

from support import apply, cli, cli_json, logits, random_rounded, save_tiny, tiny_model, tiny_tokenizer, tokens

mx, mlx_lm = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm")
WIDE = {"hidden_size": 64, "intermediate_size": 128}
BASE = {"rope_type": "default", "rope_theta": 300.0}
ROPE, HEADS = {"rope_parameters": BASE}, {"head_dim": 16}
TWO_ROPES = {"rope_parameters": {"full_attention": BASE, "sliding_attention": BASE | {"rope_theta": 50.0}}}
LINEAR = {"rope_parameters": BASE | {"mrope_section": [2, 2, 2], "partial_rotary_factor": 0.75}}
LINEAR |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 4}
FAMILIES = {
    **dict.fromkeys(("llama", "mixtral", "qwen2", "qwen3", "qwen3_moe"), ROPE),
    "mistral": ROPE | {"sliding_window": None},
    "qwen2_moe": ROPE | {"mlp_only_layers": []},
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe_text"), LINEAR),
    **dict.fromkeys(("gemma3", "gemma3_text", "gemma4"), TWO_ROPES),
    "gemma4_text": TWO_ROPES
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}


def in_mlx(folder):
    model = mlx_lm.utils.load_model(folder)[0]
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array(tokens().numpy()))))


def gap(found, wanted):
    """At the median position, since a near tie in a router may spoil any single one."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


def saved(folder, model, *edits, **budget):
    apply(model, *edits, hs.Quantize(**budget or {"bits": 5.4, "types": "A3G32,A5G64,A8G32"}), format="mlx")
    hs.save(model, tiny_tokenizer(), folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_lm_gives_our_logits_and_we_read_its_own_conversion(family, tmp_path):
    model = tiny_model(family, **WIDE | FAMILIES[family])
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    folder = saved(tmp_path / "out", model)
    read = Mlx.read_model(Origin(str(folder)), "cpu")
    assert gap(logits(read), logits(model)) < 0.04, "norms are rounded to bfloat16, and nothing else is lost"
    # For Qwen3.5 mlx-lm adds 1 to norms that are still in bfloat16.
    assert gap(in_mlx(folder), logits(read)) < (0.02 if "qwen3_5" in family else 1e-4)
    assert {"A3G32", "A5G64"} <= set(Mlx.tensor_types(Origin(str(folder))).values())

    theirs, config = mlx_lm.utils.load_model(folder)
    mlx_lm.utils.save_model(tmp_path / "theirs", theirs)
    mlx_lm.utils.save_config(config, tmp_path / "theirs/config.json")
    assert gap(logits(Mlx.read_model(Origin(str(tmp_path / "theirs")), "cpu")), in_mlx(folder)) < 1e-4


@given(st.sampled_from(AFFINE_TYPES), st.integers(0, 99))
def test_every_type_is_what_mlx_dequantises(kind, seed):
    matrix = random_rounded(kind, (3, 256), seed)
    words, floats = kind.pack(matrix), (mx.array(own.float().numpy()) for own in (matrix.scales, -matrix.offsets))
    theirs = mx.dequantize(mx.array(words), *floats, group_size=kind.group, bits=code_bits(kind))
    torch.testing.assert_close(torch.from_numpy(np.array(theirs)), matrix.values())
    assert torch.equal(unpacked(torch.from_numpy(words), 256), matrix.codes)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "mxfp8"])
def test_a_folder_of_mlx_lms_converter_is_scored(mode, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3", dtype=torch.bfloat16, **WIDE)
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True, q_mode=mode)
    assert gap(logits(Mlx.read_model(Origin(str(tmp_path / "theirs")), "cpu")), in_mlx(tmp_path / "theirs")) < 1e-4
    found = cli_json("eval", tmp_path / "theirs", "--baseline", source, "--tasks", "perplexity", "--samples", 2)
    assert found["scores"]["KL to the original (pydoc)"]["value"] > 0


@pytest.mark.parametrize("edit", [hs.Rope(band="high", angle=0.3), hs.Rope(band="high", gain=0.5)])
def test_stock_rope_edits_travel(edit, tmp_path):
    model = tiny_model(**WIDE | ROPE)
    before, folder = logits(model), saved(tmp_path / "out", model, edit, types="A8G32")
    assert gap(in_mlx(folder), logits(model)) < 0.02 < 0.04 < gap(before, logits(model))


@pytest.mark.parametrize(
    ("family", "options", "edits", "message"),
    [
        ("gpt_neox", {}, [], "cannot hold a gpt_neox model"),
        ("qwen3_moe", {}, [hs.Rope(band="low", angle=0.3)], "longrope RoPE in a qwen3_moe"),
        ("qwen2_moe", {}, [], "mlp_only_layers"),
        ("llama", {"hidden_act": "relu"}, [], "hidden_act: relu"),
        ("mistral", {}, [], "sliding window"),
        ("llama", {}, [hs.TopN(n=4)], "custom code"),
    ],
)
def test_what_mlx_lm_would_get_wrong_is_refused(family, options, edits, message, tmp_path):
    with pytest.raises(hs.InputError, match=message):
        saved(tmp_path, tiny_model(family, **WIDE | options), *edits)


def test_a_ladder_is_a_checked_folder_for_each_size(tmp_path):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16, **WIDE | ROPE)
    flags = "--format mlx --calibration pydoc --mix-share 0 --samples 4 --seq-len 32 --tasks perplexity"
    results = cli_json(
        "compress", source, "--bits", "4,7", "--types", "A3G64,A8G64", *flags.split(), "-o", tmp_path / "out"
    )
    small, large = results["sizes"]
    assert small["bytes"] < large["bytes"]
    assert small["kl"] > large["kl"]
    for size in (small, large):
        folder = tmp_path / "out" / size["file"]
        assert (folder / "model.safetensors").stat().st_size == size["bytes"]
        card = (folder / "README.md").read_text()
        assert all(words in card for words in ("library_name: mlx", "mlx_lm.generate", "Checked in mlx-lm"))
        assert json.loads((folder / "config.json").read_text())["rope_theta"] == 300
    assert "holds several models" in cli("publish", tmp_path / "out", "you/model", "--dry-run", status=2).output
    cli("publish", folder, "you/model", "--dry-run")
