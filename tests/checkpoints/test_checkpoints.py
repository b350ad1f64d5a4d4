"""Checkpoints load exactly or not at all, are really smaller, and keep what came with them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import headshear as hs
from headshear.models.anatomy import layers_of
from headshear.runtime.families import stock_class

from support import (
    FAMILIES,
    apply,
    cli,
    cli_json,
    logits,
    python_without_headshear,
    rewrite_json,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
    tokens,
)

QUICK = ("--calibration", "pydoc", "--samples", 4, "--seq-len", 64, "--no-eval")


@pytest.fixture
def saved(tmp_path):
    hs.save(apply(tiny_model(), hs.LowRank(method="svd")), tiny_tokenizer(), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_classes_refuse_an_edited_model_after_a_plain_save(family, tmp_path):
    apply(tiny_model(family), hs.TopN(n=2)).save_pretrained(tmp_path)
    with pytest.raises(Exception, match="edited by headshear"):
        stock_class(family).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="custom code"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)


@pytest.mark.parametrize("method", ["fisher", "svd"])
def test_factors_load_where_the_stock_class_fills_projections_from_their_parent(method, tmp_path):
    model = tiny_model("recurrent_gemma", block_types=["recurrent", "attention"])
    hs.save(apply(model, hs.LowRank(method=method)), tiny_tokenizer(), tmp_path / "out")
    assert_close(logits(hs.load(tmp_path / "out")[0]), logits(model))


def test_a_missing_weight_is_an_error_and_not_a_random_one(saved):
    tensors = load_file(saved / "model.safetensors")
    del tensors["model.layers.1.self_attn.q_proj.up.weight"]
    save_file(tensors, saved / "model.safetensors", {"format": "pt"})
    with pytest.raises(hs.InputError, match=r"1 missing, starting with model\.layers\.1\.self_attn\.q_proj\.up"):
        hs.load(saved)


def test_a_newer_format_is_refused(saved):
    edits = json.loads((saved / "config.json").read_text())["headshear"]
    rewrite_json(saved / "config.json", headshear=edits | {"format": 99})
    with pytest.raises(hs.InputError, match=r"format 99.*Upgrade headshear"):
        hs.load(saved)


def test_a_checkpoints_own_code_never_runs(saved):
    expected = logits(hs.load(saved, device="cpu")[0])
    (saved / "modeling_headshear.py").write_text("raise SystemExit('ran')")
    assert torch.equal(logits(hs.load(saved, device="cpu")[0]), expected)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_second_edit_shrinks_further_and_reports_what_the_headers_hold(family, tmp_path):
    folders = [save_tiny(tmp_path / "0", family, dtype=torch.bfloat16, tie_word_embeddings=True)]
    for budget in (("--remove", 0.02), ("--targets", "all", "--remove", 0.3), ("--targets", "all", "--remove", 0.3)):
        folders.append(tmp_path / str(len(folders)))
        savings = cli_json("compress", folders[-2], "-o", folders[-1], *budget, *QUICK)["savings"]
        for side, folder in zip(("before", "after"), folders[-2:], strict=True):
            tensors = load_file(folder / "model.safetensors")
            weights = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
            assert {weight.dtype for weight in weights} == {torch.bfloat16}
            assert sum(len(weight) == 400 for weight in weights) == 1
            assert savings["parameters"][side] == sum(map(torch.numel, weights))
            assert savings["bytes"][side] == sum(tensor.nbytes for tensor in tensors.values())
            assert savings["file_bytes"][side] == (folder / "model.safetensors").stat().st_size
        assert savings["targets"]["share_removed"] >= budget[-1]
        assert all(part["after"] <= part["before"] for part in savings["parts"].values())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["fisher", "power", "whitened", "svd"])
def test_biases_and_untouched_tensors_are_bit_identical(family, method):
    original = tiny_model(family, torch.bfloat16)
    model = apply(tiny_model(family, torch.bfloat16), hs.LowRank(method=method, remove=0.4))
    for old, new in zip(layers_of(original), layers_of(model), strict=True):
        assert_close([new.bias(name) for name in "qkv"], [old.bias(name) for name in "qkv"], atol=0, rtol=0)
        assert torch.equal(new.weight("v"), old.weight("v"))
    after = model.state_dict()
    for name, tensor in original.state_dict().items():
        if not any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "query_key_value")):
            assert torch.equal(after[name], tensor)


def test_shards_work_and_broken_ones_are_named(tmp_path):
    folder = tmp_path / "sharded"
    tiny_model().save_pretrained(folder, max_shard_size=12_300)
    tiny_tokenizer().save_pretrained(folder)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert any(shards[name] != shards[name.replace("bias", "weight")] for name in shards if "q_proj.bias" in name)
    assert cli_json("compress", folder, "-o", tmp_path / "out", *QUICK)["savings"]["targets"]["share_removed"] >= 0.5

    shard = folder / shards["model.layers.0.self_attn.q_proj.weight"]
    shard.write_bytes(shard.read_bytes()[:-10])
    assert f"{shard.name} is cut short" in cli("compress", folder, "-o", tmp_path / "cut", status=2).stderr
    shard.unlink()
    assert f"{shard.name}, which is missing" in cli("compress", folder, "-o", tmp_path / "cut", status=2).stderr
    assert not list(tmp_path.glob("*cut*"))


def test_a_bin_file_that_is_no_pickle_is_refused(tmp_path):
    folder = save_tiny(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(hs.InputError, match=r"pytorch_model\.bin is damaged"):
        hs.load(folder)


SIDE_FILES = """
import json
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "It's 1234 km"}], tokenize=False)
    settings = model.generation_config
    print(prompt, tokenizer(prompt).input_ids, settings.eos_token_id, settings.temperature, end=" ")
    print(model.model.rotary_emb.inv_freq.tolist())
"""


def test_side_files_survive(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    rewrite_json(source / "generation_config.json", eos_token_id=[0, 7], temperature=0.3, _from_model_config=False)
    (source / "LICENSE").write_text("terms")
    cli("compress", source, "-o", tmp_path / "out", "--method", "svd", "--no-eval")
    before, after = python_without_headshear(SIDE_FILES, source, tmp_path / "out").splitlines()
    assert after == before
    assert "<user>It's 1234 km" in after
    assert "[0, 7] 0.3" in after
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_disk_offload_gives_the_same_logits_and_cannot_be_edited(family, tmp_path):
    model = apply(tiny_model(family), hs.LowRank(targets="all", remove=0.3), hs.Rope(angle=0.5, layers=1), hs.TopN(n=4))
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = type(model).from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert_close(logits(offloaded), logits(model))
    with pytest.raises(hs.InputError, match="offloaded"):
        apply(offloaded, hs.TopN(n=2))


def test_one_mlp_width_is_a_stock_checkpoint(tmp_path, tiny):
    results = cli_json("compress", tiny, "-o", tmp_path / "out", "--stock", "--remove-total", 0.1, *QUICK)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert results["stock"]
    assert not list((tmp_path / "out").glob("*.py"))
    assert model.num_parameters() == results["savings"]["parameters"]["after"] <= 0.9 * tiny_model().num_parameters()


def test_a_single_token_takes_its_own_route_to_the_same_logits():
    model = apply(tiny_model(), hs.LowRank(targets="attention"))
    assert_close(logits(model, tokens()[:1, :1]), logits(model)[:1, :1])
