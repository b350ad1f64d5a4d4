"""Written files in llama.cpp itself, and read back."""

import gguf
import pytest
import torch

import headshear as hs
from headshear.checkpoints.configs import load_config
from headshear.checkpoints.loading import load_model
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.formats.gguf.files import read_file
from headshear.formats.gguf.format import Gguf
from headshear.formats.gguf.reading import read_config, read_model, tensor_types
from headshear.models.changes.installing import install
from headshear.models.changes.plans import Plan
from headshear.models.changes.skeletons import skeleton
from headshear.system.errors import InputError

from llama_cpp import exact_in_float16, gguf_model, logit_error, narrowed, save_gguf_model, write_gguf
from support import BLOCK_TYPES, apply, logits, random_rounded, tiny_tokenizer

NATIVE = ("llama", "mistral", "qwen2", "qwen3", "gpt_neox", "granite", "granitemoehybrid")
NATIVE += ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TABLE = [1.0, 3.0, 1.5, 2.0, 8.0, 1.0, 4.0, 2.0]
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": TABLE, "long_factor": TABLE[::-1]}
# The same as a larger base and a linear scale.
GEOMETRIC = LONGROPE | {key: [2 * 1.5**pair for pair in range(8)] for key in ("short_factor", "long_factor")}


def rope(parameters, **more):
    return {"rope_parameters": {"rope_theta": 500.0} | parameters | more}


MODELS = {family: (family, {}) for family in NATIVE} | {
    "padded vocabulary": ("qwen2", {"vocab_size": 448}),
    "window of the whole context": ("mistral", {"sliding_window": 256}),
    "sequential and tied": ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    "linear": ("qwen2", rope({"rope_type": "linear", "factor": 3.0})),
    "yarn": ("qwen3", rope(YARN)),
    "yarn, partial": ("gpt_neox", rope(YARN, attention_factor=1.4, partial_rotary_factor=0.5)),
    "yarn, own ramp": ("llama", rope(YARN, beta_fast=4.0, beta_slow=2.0)),
    "llama3": ("llama", rope(LLAMA3)),
    "longrope": ("mistral", rope(LONGROPE, original_max_position_embeddings=256, attention_factor=1.2)),
    "geometric table": ("qwen2", rope(GEOMETRIC)),
}


def assert_travels(folder, model, rounded=None, tolerance=0.004):
    """The size is the one foretold, and both headshear and llama.cpp get the model's logits from the file."""
    path = write_gguf(folder, model, rounded=rounded)
    kinds = {name: matrix.kind for name, matrix in (rounded or {}).items()}
    file_bytes = Gguf().container(model, tiny_tokenizer()).file_bytes
    assert file_bytes(model, kinds) == file_bytes(skeleton(model.config), kinds) == path.stat().st_size
    torch.testing.assert_close(logits(read_model(path, "cpu")), logits(model), atol=1e-4, rtol=0)
    assert logit_error(path, model) < tolerance
    return path


@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_gives_the_models_logits(case, tmp_path):
    family, overrides = MODELS[case]
    model = exact_in_float16(gguf_model(family, **overrides))
    assert_travels(tmp_path, model)
    if parameters := overrides.get("rope_parameters"):
        unscaled = logits(gguf_model(family, rope_parameters=parameters | {"rope_type": "default"}))
        assert (logits(model) - unscaled).norm() > 0.02 * unscaled.norm(), "a lost scaling would not show"


def test_longrope_takes_its_long_table_in_a_long_context(tmp_path):
    model = exact_in_float16(gguf_model("mistral", **rope(LONGROPE, original_max_position_embeddings=16)))
    assert_travels(tmp_path, model)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_file_that_mixes_every_type(family, tmp_path):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "head_dim": 64,
        "num_hidden_layers": 3 if family == "llama" else 4,
    }
    model = gguf_model(family, **sizes)
    matrices = {name: values for name, values in model.named_parameters() if values.ndim == 2}
    rounded = {
        name: random_rounded(GGUF_TYPES[index % len(GGUF_TYPES)], values.shape, index, size=0.02)
        for index, (name, values) in enumerate(matrices.items())
    }
    for name, matrix in rounded.items():
        matrices[name].data = matrix.values()
    path = assert_travels(tmp_path, model, rounded, tolerance=0.04)
    assert all(map(torch.equal, read_model(path, "cpu").parameters(), model.parameters()))
    expected = {name: matrix.kind.name for name, matrix in rounded.items()}
    assert tensor_types(path) == expected
    assert {*expected.values()} == {kind.name for kind in GGUF_TYPES}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_mlp_widths_by_layer_go_through_deci(family, tmp_path):
    model = exact_in_float16(gguf_model(family, **rope(LLAMA3)))
    container = Gguf().container(model, tiny_tokenizer())
    path = assert_travels(tmp_path, narrowed(model, [32, 64]))
    assert container.uneven_mlps
    assert container.file_bytes(model, {}) == path.stat().st_size
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == "deci"
    assert read_config(path).headshear["layers"] == [{"mlp": 32}, {"mlp": 64}]


def test_other_graphs_take_one_narrower_width(tmp_path):
    model = exact_in_float16(gguf_model("qwen3"))
    assert not Gguf().container(model, tiny_tokenizer()).uneven_mlps
    assert_travels(tmp_path, narrowed(model, [64, 64]))
    with pytest.raises(InputError, match="MLP widths that differ by layer"):
        Gguf().check(narrowed(model, [32, 64]), None)


@pytest.mark.parametrize("edit", [hs.Rope(band="low", angle=0), hs.Rope(band="high", angle=0.5)])
def test_rope_edits_travel_where_the_graph_has_a_table(edit, tmp_path):
    model, other = exact_in_float16(gguf_model(**rope({"rope_type": "default"}))), gguf_model("qwen2")
    before = logits(model)
    for one in (model, other):
        apply(one, edit)
    assert (logits(model) - before).norm() > 0.02 * before.norm()
    assert_travels(tmp_path, model)
    with pytest.raises(InputError, match="qwen2 architecture cannot hold this longrope RoPE"):
        Gguf().check(other, None)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("cohere", {}, "git clone"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "git clone"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob: False"),
        ("olmoe", {"clip_qkv": 1.0}, "clip_qkv"),
        ("llama", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("gpt_neox", {"hidden_act": "relu"}, "activation 'relu'"),
        ("llama", rope({"rope_type": "dynamic", "factor": 2.0}), "RoPE of type 'dynamic'"),
        ("qwen3", rope(LLAMA3), "this llama3 RoPE"),
        ("qwen3", rope(YARN, beta_fast=4.0), "this yarn RoPE"),
        ("qwen2", {"head_dim": 32}, "head_dim of 32"),
        ("qwen3", {"attention_bias": True}, "attention_bias: True"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias: False"),
        ("gemma", {"tie_word_embeddings": False}, "not tied"),
        ("gemma2", {"query_pre_attn_scalar": 8}, "query_pre_attn_scalar of 8"),
        ("gemma2", {"final_logit_softcapping": None}, "always applies both"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "follow no period"),
        ("olmo2", {}, "only with help"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(family, overrides, message, tmp_path):
    model = gguf_model(family, **overrides)
    with pytest.raises(InputError, match=message):
        Gguf().check(skeleton(model.config), None)
    with pytest.raises(InputError, match=message):
        write_gguf(tmp_path, model)
    assert not any(tmp_path.iterdir())


def test_a_window_that_llama_cpp_ignores_becomes_the_context(tmp_path):
    model = exact_in_float16(gguf_model("mistral", sliding_window=64))
    with pytest.warns(hs.HeadshearWarning, match="declares a context of 64 tokens"):
        path = write_gguf(tmp_path, model)
    assert read_file(path).get("llama.context_length") == 64
    assert logit_error(path, model) < 0.004


@pytest.mark.parametrize("setting", [{"top_n": [{"n": 2}]}, {"angles": [[0.5] * 16]}, {"gains": [[0.5] * 16]}])
def test_layer_settings_are_refused_by_name(setting):
    model = gguf_model()
    install(model, Plan(settings={0: setting}))
    with pytest.raises(InputError, match=f"layer settings: {next(iter(setting))}"):
        Gguf().check(model, None)


def test_a_matrix_that_cannot_be_stored_leaves_no_file(tmp_path):
    model, name = gguf_model(), "model.layers.1.mlp.up_proj.weight"
    for kind, shape, message in [
        ("Q4_K", (96, 256), "as Q4_K"),
        ("W4G32", (96, 64), "as W4G32"),
        ("Q4_0", (128, 64), "128"),
    ]:
        with pytest.raises(InputError, match=message):
            write_gguf(tmp_path, model, rounded={name: random_rounded(BLOCK_TYPES[kind], shape)})
    model.get_parameter(name).data[0, 0] = 1e6
    with pytest.raises(InputError, match=r"up_proj\.weight is not finite"):
        write_gguf(tmp_path, model)
    assert not any(tmp_path.iterdir())


def test_a_streamed_model_gives_the_same_file_under_a_safe_name_and_no_path(tmp_path):
    source = save_gguf_model(tmp_path / "private" / "my phi3: v2", "qwen2")
    (config, origin), (model, tokenizer) = load_config(source), hs.load(source)
    rounded = {
        name: random_rounded(BLOCK_TYPES["Q5_1"], values.shape)
        for name, values in model.named_parameters()
        if ".mlp." in name
    }
    path = write_gguf(tmp_path / "resident", model, tokenizer, rounded)
    streamed = write_gguf(tmp_path / "streamed", load_model(origin, config, "cpu", stream=True), tokenizer, rounded)
    assert path.name == "my-phi3-v2-F16.gguf"
    assert path.read_bytes() == streamed.read_bytes()
    assert b"private" not in path.read_bytes()
    assert logit_error(path, read_model(path, "cpu")) < 0.04
