import copy
import json
import re

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import headshear as hs
from headshear.checkpoints.configs import load_config
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import Origin
from headshear.formats import sharding
from headshear.formats.compressed_tensors import shards
from headshear.formats.compressed_tensors.format import CompressedTensors
from headshear.formats.compressed_tensors.reading import is_compressed, read_config, read_model, tensor_types
from headshear.models.changes.installing import install
from headshear.models.changes.plans import Plan
from headshear.models.changes.skeletons import skeleton
from headshear.models.describing.profiles import profile_of
from headshear.models.description import decoder_of
from headshear.runtime.families import default_attention
from headshear.runtime.layers import reshape_layer
from headshear.system.errors import HeadshearWarning, InputError

from hub_server import serving
from support import BLOCK_TYPES, FAMILIES, apply, logits, random_rounded, tiny_model, tiny_tokenizer, tokens

WIDE = {"hidden_size": 128, "intermediate_size": 192}
Q = "model.layers.0.self_attn.q_proj.weight"


def round_all(model, form):
    """Every type that fits in turn, but one for the matrices that vLLM fuses."""
    container, rounded, turns = form.container(model, None), {}, {}
    embedding = model.get_input_embeddings().weight
    for seed, (name, weight) in enumerate(model.named_parameters()):
        offered = container.types * (container.rounds_embeddings or weight is not embedding)
        kinds = [kind for kind in offered if weight.ndim == 2 and kind.fits(weight.shape)]
        if kinds:
            turn = turns.setdefault(re.sub(r"[qkv]_proj|(gate|up)_proj", "", name), len(turns))
            rounded[name] = random_rounded(kinds[turn % len(kinds)], weight.shape, seed)
    return rounded


def written(model, folder, form=None):
    """Writes the folder, checks its size, and returns the matrices and the float32 model that it stands for."""
    form = form or CompressedTensors()
    rounded = round_all(model, form)
    form.write(hs.QuantizedModel(model, rounded), tiny_tokenizer(), folder)
    size, types = form.container(model, None).file_bytes, {name: matrix.kind for name, matrix in rounded.items()}
    on_disk = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert size(model, types) == size(skeleton(model.config).to(model.dtype), types) == on_disk
    expected = copy.deepcopy(model)
    for name, weight in expected.named_parameters():
        weight.data = rounded[name].values() if name in rounded else weight.data.float()
    return rounded, expected


def in_transformers(folder, like, **options):
    attention = {} if options else {"attn_implementation": default_attention(like.config)}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **attention, **options)


def assert_same(model, expected):
    # transformers unpacks in the first forward pass.
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)
    for name, weight in expected.named_parameters(remove_duplicate=False):
        assert torch.equal(model.get_parameter(name), weight), name


def edit_config(folder, change):
    values = json.loads((folder / "config.json").read_text())
    change(values)
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mixtral"])
def test_every_family_loads_with_exactly_the_rounded_values(family, tmp_path):
    model = tiny_model(family, **WIDE)
    rounded, expected = written(model, tmp_path)
    assert len({matrix.kind.name for matrix in rounded.values()}) >= 3
    assert_same(in_transformers(tmp_path, model), expected)
    origin = Origin(str(tmp_path))
    assert_same(read_model(origin, "cpu"), expected)
    types = tensor_types(origin)
    matrices = [name for name, values in skeleton(read_config(origin)).named_parameters() if values.ndim > 1]
    assert types == {name: rounded[name].kind.name if name in rounded else "F32" for name in matrices}
    model.save_pretrained(tmp_path / "stock")
    keys = {re.sub("_(packed|scale|shape)$", "", key) for key in load_file(tmp_path / "model.safetensors")}
    assert keys == load_file(tmp_path / "stock/model.safetensors").keys()


@pytest.mark.parametrize(("family", "dtype"), [("gpt_neox", torch.float16), ("qwen2", torch.bfloat16)])
def test_a_streamed_16_bit_model_is_written_in_shards(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(shards, "_PACKED_AT_ONCE", 1000)
    tiny_model(family, dtype, **WIDE).save_pretrained(tmp_path / "stock")
    config, origin = load_config(tmp_path / "stock")
    _, expected = written(load_model(origin, config, "cpu", stream=True), tmp_path / "out")
    files = list((tmp_path / "out").glob("*.safetensors"))
    assert len(files) > 3
    # The embedding is larger than a shard, and has its own.
    assert [len(load_file(file)) for file in files if file.stat().st_size > 64_000] == [1]
    assert {tensor.dtype for file in files for tensor in load_file(file).values()} == {dtype, torch.int32, torch.int64}
    assert_same(in_transformers(tmp_path / "out", expected), expected)
    assert_same(read_model(Origin(str(tmp_path / "out")), "cpu"), expected)
    native = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert native.generate(tokens(1), max_new_tokens=2, min_new_tokens=2).shape == (1, 22)
    assert native.dtype == dtype


def test_a_tied_table_stays_dense_and_tied(tmp_path):
    model = tiny_model("gemma2", **WIDE)
    assert "model.embed_tokens.weight" not in written(model, tmp_path)[0]
    for loaded in (in_transformers(tmp_path, model), read_model(Origin(str(tmp_path)), "cpu")):
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({Q: ("W8G32", (64, 128))}, "q_proj is W8G32, k_proj is unrounded, v_proj is unrounded"),
        (
            {
                f"model.layers.1.mlp.{part}_proj.weight": (kind, (192, 128))
                for part, kind in [("gate", "W4G32"), ("up", "W4G64")]
            },
            r"layers\.1\.mlp, gate_proj is W4G32, up_proj is W4G64",
        ),
        ({Q: ("Q4_0", (64, 128))}, "as Q4_0. Use one of: W4G128"),
        ({Q: ("W4G32", (32, 128))}, r"rounded as \[32, 128\]"),
        ({"lm_head.weight": ("W4G32", (400, 128))}, "has no lm_head.weight"),
        ({"model.embed_tokens.weight": ("W4G32", (400, 128))}, "cannot load a packed embedding"),
    ],
)
def test_what_breaks_the_rules_is_refused_before_anything_is_written(change, message, tmp_path):
    rounded = {name: random_rounded(BLOCK_TYPES[kind], shape) for name, (kind, shape) in change.items()}
    with pytest.raises(InputError, match=message):
        CompressedTensors().write(hs.QuantizedModel(tiny_model("gemma2", **WIDE), rounded), tiny_tokenizer(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_unrounded_experts_beside_rounded_matrices_are_refused(tmp_path):
    model = tiny_model("mixtral", **WIDE)
    rounded = {name: matrix for name, matrix in round_all(model, CompressedTensors()).items() if "attn" in name}
    with pytest.raises(InputError, match="all experts are rounded"):
        CompressedTensors().write(hs.QuantizedModel(model, rounded), tiny_tokenizer(), tmp_path)


def reshaped(family, settings):
    """A model with these settings, and random weights and channel orders in the new modules."""
    model, plan = tiny_model(family, **WIDE), Plan()
    donor = copy.deepcopy(model)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for index, changes in enumerate(settings):
            reshape_layer(decoder_of(donor), profile_of(donor).description, index, changes)
            weights = donor.base_model.layers[index].state_dict()
            for name in [name.removesuffix("kept") for name in weights if name.endswith("kept")]:
                sizes = [len(weights[name + part]) for part in ("kept", "mixed")]
                weights[name + "kept"], weights[name + "mixed"] = torch.randperm(sum(sizes)).split(sizes)
            plan.add(index, changes, {name: values.clone() for name, values in weights.items()})
    install(model, plan)
    return model


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen2"])
def test_custom_code_holds_every_setting(family, tmp_path):
    model = reshaped(family, [{"qk": 32, "v": 32, "o": 32, "mlp": 96}, {"q": [8, None, 8, 8], "k": 32}])
    pairs = len(model.base_model.rotary_emb.inv_freq)
    install(model, Plan({1: {"angles": [[0.5] * pairs], "gains": [[1.5] * pairs]}}))
    apply(model, hs.TopN(n=5))
    form = CompressedTensors(custom_code=True)
    assert form.container(model, None).uneven_mlps
    rounded, expected = written(model, tmp_path, form)
    assert {"mix", "up", "down"} <= {name.split(".")[-2] for name in rounded}
    for loaded in (in_transformers(tmp_path, model, trust_remote_code=True), read_model(Origin(str(tmp_path)), "cpu")):
        row = tokens(1, 9)
        # One token comes first, since it takes the factors' fast path before anything has been unpacked.
        with torch.no_grad():
            steps = [loaded(row[:, :1], use_cache=True)]
            for index in range(1, 9):
                steps.append(loaded(row[:, index : index + 1], past_key_values=steps[-1].past_key_values))
        cached = torch.cat([step.logits for step in steps], 1)
        torch.testing.assert_close(cached, logits(expected, row), atol=1e-4, rtol=1e-4)
        assert_same(loaded, expected)


def test_settings_need_custom_code_but_one_narrower_width_does_not(tmp_path):
    bare = skeleton(reshaped("llama", [{"v": 32, "mlp": 96}, {}]).config)
    with pytest.raises(InputError, match=r"settings v, mlp.*--custom-code"):
        CompressedTensors().check(bare, None)
    CompressedTensors(custom_code=True).check(bare, None)
    narrowed = reshaped("llama", [{"mlp": 96}] * 2)
    assert not CompressedTensors().container(narrowed, None).uneven_mlps
    _, expected = written(narrowed, tmp_path)
    assert_same(in_transformers(tmp_path, narrowed), expected)


def by_the_library(folder, weights, compress=True, **scheme):
    """A folder from the library's own quantiser."""
    model = tiny_model(**WIDE)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | scheme}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            values, shape = module.weight.detach(), module.weight_scale.shape
            rows, groups = shape if len(shape) == 2 else (1, 1)
            values = values.view(rows, -1, groups, values.shape[1] // groups)
            ranges = (values.amin((1, 3)).view(shape), values.amax((1, 3)).view(shape))
            if (overall := getattr(module, "weight_global_scale", None)) is not None:
                overall.data = generate_gparam(values.min(), values.max())
            scale, zero = calculate_qparams(*ranges, module.quantization_scheme.weights, overall)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
            module.quantization_status = type(module.quantization_status).FROZEN
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=None if compress else "dense")
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return Origin(str(folder))


GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("weights", "name", "compress"),
    [
        (GROUPS | {"symmetric": False, "actorder": "weight"}, "W4G32-asym", True),
        (GROUPS | {"num_bits": 3}, "W3G32", True),
        (GROUPS, "W4G32", False),
        ({"num_bits": 8, "strategy": "channel"}, "W8-channel", True),
        (FP8 | {"strategy": "tensor"}, "FP8-tensor", True),
        (FP8 | {"strategy": "block", "block_structure": [32, 32]}, "FP8-block", True),
    ],
)
def test_anyones_folder_is_read_as_transformers_runs_it(weights, name, compress, tmp_path):
    origin, original = by_the_library(tmp_path, weights, compress), tiny_model(**WIDE)
    assert is_compressed(origin)
    assert not hasattr(read_config(origin), "quantization_config")
    model = read_model(origin, "cpu")
    torch.testing.assert_close(logits(model), logits(in_transformers(tmp_path, model)), atol=1e-4, rtol=1e-4)
    assert 0 < (model.get_parameter(Q) - original.get_parameter(Q)).norm() < 0.3 * original.get_parameter(Q).norm()
    assert model.state_dict().keys() == original.state_dict().keys()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
    assert not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())
    assert (tensor_types(origin)[Q], tensor_types(origin)["lm_head.weight"]) == (name, "F32")


def test_fp4_with_two_levels_of_scales_is_read(tmp_path):
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    origin = by_the_library(tmp_path, weights | {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn})
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    logits(theirs)
    ours = read_model(origin, "cpu").get_parameter(Q)
    assert torch.equal(ours, theirs.get_parameter(Q).float())
    assert 0 < (ours - tiny_model(**WIDE).get_parameter(Q)).norm() < 0.2 * ours.norm()
    assert tensor_types(origin)[Q] == "FP4G16"


def test_columns_that_name_their_groups_are_followed(tmp_path):
    """The library cannot write these any more, so the answer is known by permuting a plain folder's columns."""
    origin = by_the_library(tmp_path, GROUPS | {"symmetric": False})
    plain, order = read_model(origin, "cpu"), torch.randperm(128, generator=torch.Generator().manual_seed(0))
    tensors = load_file(tmp_path / "model.safetensors")
    codes = (tensors[f"{Q}_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    tensors |= {f"{Q}_packed": pack_to_int32(codes[:, order].char(), 4), f"{Q}_g_idx": (order // 32).int()}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda values: group(values)["weights"].update(actorder="group"))
    assert torch.equal(read_model(origin, "cpu").get_parameter(Q), plain.get_parameter(Q)[:, order])


def test_quantised_experts_are_read(tmp_path):
    tiny_model("mixtral", **WIDE).save_pretrained(tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.1.w2.weight"
    matrix = random_rounded(BLOCK_TYPES["W4G32"], tensors.pop(key).shape)
    packed = {
        "packed": pack_to_int32(matrix.codes.char() - 8, 4),
        "scale": matrix.scales,
        "shape": torch.tensor([128, 192]),
    }
    save_file(tensors | {f"{key}_{part}": values for part, values in packed.items()}, tmp_path / "model.safetensors")
    section = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    section["config_groups"] = {"experts": {"targets": ["re:.*w2$"], "weights": GROUPS}}
    edit_config(tmp_path, lambda values: values.update(quantization_config=section))
    model = read_model(Origin(str(tmp_path)), "cpu")
    assert torch.equal(model.model.layers[1].mlp.experts.down_proj[1], matrix.values())


def test_quantised_activations_and_cache_are_named_in_a_warning(tmp_path):
    origin = by_the_library(tmp_path, FP8 | {"strategy": "channel"}, input_activations=FP8 | {"strategy": "tensor"})
    edit_config(tmp_path, lambda values: values["quantization_config"].update(kv_cache_scheme=FP8))
    with pytest.warns(HeadshearWarning, match="also quantises activations and the KV cache"):
        read_model(origin, "cpu")


def group(values):
    return values["quantization_config"]["config_groups"]["group_0"]


def section(**changes):
    return lambda values, tensors: values["quantization_config"].update(changes)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    by_the_library(folder, GROUPS | {"symmetric": False})
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda values, tensors: tensors.pop(f"{Q}_scale"), "q_proj.weight .* has no 'weight_scale'"),
        (lambda values, tensors: tensors.pop(f"{Q}_zero_point"), "has no 'weight_zero_point'"),
        (lambda values, tensors: tensors.pop("model.norm.weight"), "1 missing"),
        (lambda values, tensors: tensors[f"{Q}_scale"].fill_(torch.nan), "not finite"),
        (lambda values, tensors: group(values)["weights"].update(num_bits=2), "not packed at 2 bits"),
        (lambda values, tensors: group(values)["weights"].update(group_size=64), "groups of 64"),
        (lambda values, tensors: group(values)["weights"].update(num_bits="many"), "was refused.*num_bits"),
        (lambda values, tensors: group(values).update(targets=["re:("]), "was refused"),
        (lambda values, tensors: group(values).update(targets=["re:.*mlp"]), "no group of the config names it"),
        (lambda values, tensors: values.update(intermediate_size=64), "mismatched"),
        (lambda values, tensors: values.update(num_hidden_layers=1), "unexpected"),
        (lambda values, tensors: values.update(model_type="gpt2"), "unexpected in the model that config.json"),
        (section(config_groups=[1]), "was refused"),
        (section(quant_method="awq"), "quant_method compressed-tensors"),
        (section(sparsity_config={"format": "sparse-24-bitmask"}), "stored sparsely"),
        (section(transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}), "transform 'u'"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(damage, message, sound, tmp_path):
    (values, tensors), folder = copy.deepcopy(sound), tmp_path / "damaged"
    damage(values, tensors)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        read_model(Origin(str(folder)), "cpu")


def test_a_checkpoints_own_code_never_runs(tmp_path):
    origin = by_the_library(tmp_path, GROUPS)
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit_config(tmp_path, lambda values: values.update(auto_map={"AutoModelForCausalLM": "own.Model"}))
    with pytest.raises(InputError, match="--ignore-model-code"):
        hs.score(tmp_path)
    assert type(read_model(origin, "cpu")).__name__ == "LlamaForCausalLM"


def test_other_folders_are_not_compressed(tiny, tmp_path):
    assert not is_compressed(Origin(str(tiny)))
    assert not is_compressed(Origin(str(tmp_path)))


def test_a_repository_is_read_at_the_revision_asked_for(tmp_path):
    local = read_model(by_the_library(tmp_path / "source", GROUPS), "cpu")
    files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    with serving(tmp_path / "home") as hub:
        repository = hub.add("someone/tiny-w4", files, private=False)
        origin = Origin("someone/tiny-w4", repository.refs["main"])
        repository.commit(files | {"model.safetensors": b"later"})
        assert is_compressed(origin)
        assert tensor_types(origin)[Q] == "W4G32"
        assert_same(read_model(origin, "cpu"), local)
