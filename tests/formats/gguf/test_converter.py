"""Files whose layout comes from llama.cpp's converter, which is also the judge: it is given the rounded model."""

import json

import pytest
import torch

import headshear as hs
from headshear.checkpoints.origin import Origin
from headshear.formats.gguf import converter, files
from headshear.formats.gguf.files import read_file, typed
from headshear.formats.gguf.format import Gguf

from converting import quick_converter
from llama_cpp import QUICK, exact_in_float16, gguf_model, need_llama, save_gguf_model
from support import apply, cli, cli_json, logits, rewrite_json, rewrite_tensors, tiny_tokenizer

KL = "KL to the original (pydoc)"
QWEN = {"vocab_size": 416, "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
# Each with a tensor that shows its kind of mapping.
KINDS = {
    "rows reordered, and stacks halved": ("granitemoe", {}, "blk.0.ffn_gate_exps.weight"),
    "columns reordered, matrices merged, norms raised": ("qwen3_5_text", QWEN, "blk.0.ssm_out.weight"),
    "a matrix cut up and transposed": ("deepseek_v3", {}, "blk.1.attn_k_b.weight"),
    "stacks transposed and interleaved": ("gpt_oss", {}, "blk.0.ffn_up_exps.weight"),
    "a second embedding, within a wrapper": ("gemma4", {}, "per_layer_token_embd.weight"),
    "a Mamba hybrid": ("nemotron_h", {"n_groups": 1}, "blk.0.ssm_in.weight"),
}


@pytest.fixture(scope="module")
def script(checkout):
    with quick_converter(found := converter.find_script(str(checkout))):
        yield found


def rounded_file(folder, model, script, *edits, **budget):
    apply(model, *edits, hs.Quantize(**budget or {"bits": 6.0, "types": "Q4_0,Q8_0"}), converter=script)
    hs.save(model, tiny_tokenizer(), folder)
    return read_file(folder / json.loads((folder / "results.json").read_text())["sizes"][0]["file"])


def require_as_converted(file, model, script):
    theirs = converter.convert(script, model, tiny_tokenizer(), with_projector=False).template
    assert {name: own.shape for name, own in file.entries.items()} == {
        n: own.shape for n, own in theirs.entries.items()
    }
    for name in file.entries:
        torch.testing.assert_close(file.values(name), theirs.values(name), atol=1e-3, rtol=1e-3, msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_is_what_the_converter_makes_of_the_rounded_model(kind, script, tmp_path):
    family, options, telling = KINDS[kind]
    original, model = (exact_in_float16(gguf_model(family, **options)) for _ in range(2))
    file = rounded_file(tmp_path, model, script)
    require_as_converted(file, model, script)
    assert file.entries[telling].type_name in ("Q4_0", "Q8_0")
    assert all(
        own.type_name in files.FLOATS for name, own in file.entries.items() if "gate_inp" in name or "conv" in name
    )
    assert str(tmp_path.parent) not in str(file.fields)
    read = Gguf(converter=script).read_beside(Origin(str(file.path)), original, tiny_tokenizer(), None)
    assert type(read) is type(original)
    assert (logits(read) - logits(model)).norm() < 0.05 * (logits(original) - logits(model)).norm()


def test_reordered_columns_are_rounded_under_their_own_hessian(script, tmp_path):
    model, name = gguf_model("qwen3_5_text", **QWEN), "model.layers.0.linear_attn.out_proj"
    module = model.get_submodule(name)
    # One head's outputs are a hundred times the others', so its columns alone matter.
    module.register_forward_pre_hook(lambda _, given: given[0] * torch.tensor([1, 100, 1, 1]).repeat_interleave(16))
    before = module.weight.detach().clone()
    rounded_file(tmp_path, model, script, types="Q4_0")
    seen = (model.get_submodule(name).weight - before).square().view(-1, 4, 16).mean((0, 2))
    assert seen.argmin() == 1


def test_equal_rows_and_equal_layers_keep_their_places(script, tmp_path):
    model = exact_in_float16(gguf_model("smollm3"))
    first, second = model.model.layers
    first.mlp.up_proj.weight.data[10:20] = first.mlp.up_proj.weight.data[3]
    first.mlp.gate_proj.weight.data[40:50] = first.mlp.up_proj.weight.data[40:50] = 0
    first.input_layernorm.weight.data[:] = first.post_attention_layernorm.weight.data[:] = 1
    second.load_state_dict(first.state_dict())
    require_as_converted(rounded_file(tmp_path, model, script), model, script)


def test_pruning_and_rope_edits_are_converted_anew(script, tmp_path):
    model = exact_in_float16(gguf_model("smollm3", intermediate_size=256))
    file = rounded_file(tmp_path, model, script, hs.Rope(gain=0.8), bits=3.5, narrow=True, types="Q4_0")
    assert file.get("smollm3.feed_forward_length") < 256
    require_as_converted(file, model, script)


@pytest.mark.parametrize("edits", [[], [hs.Rope(gain=0.8)]])
def test_a_prediction_head_is_kept_and_rounded(edits, script, tmp_path):
    def head(tensors):
        copied = {
            key.replace("model.layers.1.", "mtp.layers.0."): own + 1
            for key, own in tensors.items()
            if ".layers.1." in key
        }
        norms = {
            f"mtp.{name}.weight": torch.rand(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        return copied | norms | {"mtp.fc.weight": torch.randn(64, 128)}

    source = save_gguf_model(tmp_path / "source", "qwen3_5_text", **QWEN)
    rewrite_tensors(source, lambda tensors: head({k.replace("language_model.", ""): v for k, v in tensors.items()}))
    file = rounded_file(tmp_path / "out", hs.load(source)[0], script, *edits, types="Q8_0")
    assert file.get("qwen35.nextn_predict_layers") == 1
    assert (
        file.entries["blk.2.nextn.eh_proj.weight"].type_name == file.entries["blk.2.ffn_up.weight"].type_name == "Q8_0"
    )


def test_a_vision_model_gets_its_projector(script, tmp_path):
    source = save_gguf_model(tmp_path / "source", "idefics3")
    inner = json.loads((source / "config.json").read_text())["text_config"]
    rewrite_json(source / "config.json", text_config=inner | {"architectures": ["VLlama3ForCausalLM"]})
    (source / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    results = cli_json("compress", source, "--bits", 6, "--converter", script, *QUICK, "-o", tmp_path / "out")
    projector = read_file(tmp_path / "out/mmproj-F16.gguf")
    assert projector.get("clip.has_vision_encoder")
    assert results["savings"]["bytes"]["after"] > results["sizes"][0]["bytes"]
    assert "--mmproj" in (tmp_path / "out/README.md").read_text()
    assert "mmproj-F16.gguf" in cli_json("publish", tmp_path / "out", "you/model", "--dry-run")["uploaded"]


@pytest.fixture(scope="module")
def mixture(script, tmp_path_factory):
    """A checkpoint outside the table, and the converter's file of it."""
    source = save_gguf_model(tmp_path_factory.mktemp("mixture") / "source", "granitemoe")
    template = source.with_name("f16.gguf")
    assert not converter._run(script, source, "--outtype", "f16", "--outfile", template)
    return source, template


def test_a_run_is_checked_in_llama_cpp_and_scored_again_through_a_template(mixture, script, tmp_path):
    need_llama()
    (source, template), out = mixture, tmp_path / "out"
    results = cli_json("compress", source, "--bits", 6, "--template", template, *QUICK, "-o", out)
    assert results["verdict"]["runtime"].startswith("Checked in llama.cpp")
    assert results["verdict"]["runtime"] in (out / "README.md").read_text()
    again = cli_json("eval", out, "--baseline", source, "--converter", script, "--seq-len", 32, "--tasks", "perplexity")
    assert again["scores"][KL]["value"] == pytest.approx(results["scores"][KL]["value"], rel=1e-3)
    assert "--baseline" in cli("eval", out, status=2).output
    assert "git clone" in cli("eval", out, "--baseline", source, status=2).output


def test_other_peoples_split_and_fused_files_are_read(mixture, script, tmp_path):
    source, template = mixture
    options = "--outtype", "f16", "--fuse-qkv", "--split-max-tensors", 9, "--outfile", tmp_path / "theirs.gguf"
    assert not converter._run(script, source, *options)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) > 1
    assert "blk.0.attn_qkv.weight" in read_file(parts[-1]).entries
    flags = "--baseline", source, "--template", template, "--seq-len", 32, "--tasks", "perplexity"
    assert cli_json("eval", tmp_path, *flags)["scores"][KL]["value"] < 1e-4
    parts[-1].unlink()
    assert parts[-1].name in cli("eval", tmp_path, *flags, status=2).output.replace("\n", "")


def test_a_file_or_template_of_another_model_is_refused(mixture, tmp_path):
    source, template = mixture
    for parameter in ("model.layers.1.self_attn.v_proj.weight", "model.layers.0.input_layernorm.weight"):
        model = hs.load(source)[0]
        model.get_parameter(parameter).data[3] += 0.0123
        with pytest.raises(hs.InputError, match=f"not made from this model: it does not hold {parameter}"):
            apply(model, hs.Quantize(bits=6.0), template=template)
    with pytest.raises(hs.InputError, match="of the unedited model"):
        apply(model, hs.Rope(gain=0.5), hs.Quantize(bits=6.0), template=template)
    file = read_file(template)
    fields = {key: own for key, own in file.fields.items() if own.value != []} | typed(
        {"granitemoe.rope.freq_base": 5.0}
    )
    files.write_file(
        tmp_path / "other.gguf", fields, [*file.entries.values()], (own.numpy() for own in file.data.values())
    )
    with pytest.raises(hs.InputError, match=r"its granitemoe\.rope\.freq_base is 5"):
        hs.score(tmp_path / "other.gguf", "perplexity", baseline=source, template=template, seq_len=32)


def test_without_a_converter_the_error_says_how_to_get_one(tmp_path):
    source = save_gguf_model(tmp_path / "source", "granitemoe")
    for more in ([], ["--converter", tmp_path]):
        said = " ".join(cli("compress", source, "--bits", 5, *more, "--dry-run", status=2).output.split())
        assert "git clone --depth 1 https://github.com/ggml-org/llama.cpp" in said
