"""Models as they are published: adapters, FP8, MXFP4 and pickles. peft and transformers are the judges."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import headshear as hs

from support import cli, logits, rewrite_json, save_tiny, tiny_model, tiny_tokenizer


def adapter_of(base, folder, tokens=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("qwen2", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"target_modules": ["v_proj"], "tokens": 432}),
    ],
)
def test_an_adapter_is_merged_into_the_base_that_it_names(family, options, tmp_path):
    adapted = adapter_of(save_tiny(tmp_path / "base", family), tmp_path / "adapter", **options)
    torch.testing.assert_close(logits(hs.load(tmp_path / "adapter")[0]), logits(adapted), atol=1e-4, rtol=1e-4)


def test_an_edit_of_an_adapter_keeps_its_tokenizer_and_the_bases_licence(tmp_path, cache):
    base, adapter, out = save_tiny(tmp_path / "base"), tmp_path / "adapter", tmp_path / "out"
    (base / "LICENSE").write_text("Terms")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    adapted, tokenizer = adapter_of(base, adapter, target_modules=["v_proj"]), tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(adapter)
    cli("edit", adapter, "--top-n", 64, "--no-eval", "--stream", "-o", out)
    model, tokenizer = hs.load(out)
    torch.testing.assert_close(logits(model), logits(adapted), atol=1e-4, rtol=1e-4)
    assert tokenizer.chat_template.endswith("!")
    assert (out / "LICENSE").read_text() == "Terms"
    assert all(words in (out / "README.md").read_text() for words in ("license: mit", "merged into its base"))
    assert not (out / "adapter_config.json").exists()


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapter_of(save_tiny(tmp_path / "base"), adapter := tmp_path / "adapter", target_modules=["v_proj"])
    for base, message in [
        (save_tiny(tmp_path / "shallow", num_hidden_layers=1), "has a place for"),
        (save_tiny(tmp_path / "wide", hidden_size=64), "does not fit"),
        (adapter, "is an adapter for"),
        ("", "names no base model"),
    ]:
        rewrite_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(hs.InputError, match=message):
            hs.load(adapter)


def test_fp8_is_dequantised_by_blocks_and_the_card_says_so(tmp_path):
    folder, wanted, tensors = save_tiny(tmp_path / "source", "qwen3_moe", dtype=torch.bfloat16), {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        wanted[name] = tensors[name] = values
        if name.endswith("proj.weight"):
            # Blocks of 32 do not divide 48.
            scales = 0.01 + torch.rand(-(-len(values) // 32), -(-values.shape[1] // 32)) / 100
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(values), : values.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = (values / spread).to(torch.float8_e4m3fn), scales
            wanted[name] = (tensors[name].float() * spread).bfloat16()
    save_file(wanted, folder / "model.safetensors")
    plain = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    rewrite_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert torch.equal(logits(hs.load(folder)[0]), plain)
    cli("edit", folder, "--top-n", 8, "--no-eval", "-o", tmp_path / "out")
    assert "was itself quantised, as FP8" in (tmp_path / "out/README.md").read_text()
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_mxfp4_is_what_transformers_dequantises(tmp_path):
    folder = save_tiny(tmp_path / "source", "gpt_oss", dtype=torch.bfloat16, hidden_size=64)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name, values in tensors.items() if values.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    rewrite_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()
    ours = hs.load(folder)[0].state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_tensors_load_and_pickled_code_never_runs(tmp_path, cache):
    folder, model = save_tiny(tmp_path / "source", "qwen2"), tiny_model("qwen2")
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert torch.equal(logits(hs.load(folder)[0]), logits(model))
    torch.save(model.state_dict() | {"more": Payload(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(hs.InputError, match="holds more than tensors"):
        hs.load(folder)
    assert not (tmp_path / "ran").exists()
