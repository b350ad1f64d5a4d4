"""An output is its source plus the edit: the same side files, config keys and dtypes, wherever the model came from."""

import io
import json
import os
import shutil
import sys

import psutil
import pytest
import sentencepiece
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import headshear as hs
from headshear.checkpoints import writing
from headshear.checkpoints.configs import load_config
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import origin_of
from headshear.checkpoints.side_files import is_side_file
from headshear.checkpoints.tokenizer_files import load_tokenizer
from headshear.checkpoints.writing import write_checkpoint
from headshear.models.changes.stock_form import make_dense

from support import FAMILIES, VOCABULARY, apply, logits, prose, save_tiny, tiny_model, tiny_tokenizer

FACTORS = hs.LowRank(method="svd", remove=0.4)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def read(path):
    return json.loads(path.read_text())


def change(path, without=(), **values):
    kept = {key: value for key, value in read(path).items() if key not in without}
    path.write_text(json.dumps(kept | values, indent=3))


def differing(first, second, name="config.json"):
    old, new = read(first / name), read(second / name)
    return {key for key in old | new if old.get(key, ...) != new.get(key, ...)}


def rewrite(source, output, *edits, dense=False, stream=False):
    config, origin = load_config(source)
    model = apply(load_model(origin, config, "cpu", stream=stream), *edits)
    if dense:
        make_dense(model)
    write_checkpoint(model, load_tokenizer(origin, config), output)
    return model


def in_older_form(folder, family="llama", **values):
    """The keys as transformers 4 spells them."""
    save_tiny(folder, family)
    rope = {"rotary_emb_base": 5e5, "rotary_pct": 0.5} if family == "gpt_neox" else {"rope_theta": 5e5}
    older = {"torch_dtype": "float32", "transformers_version": "4.44.0", **rope, **values}
    change(folder / "config.json", without=("rope_parameters", "dtype"), **older)
    change(folder / "tokenizer_config.json", without=["backend"], tokenizer_class="PreTrainedTokenizerFast")
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_side_files_are_copied_and_nothing_else(tmp_path, stream):
    source = in_older_form(tmp_path / "source")
    change(source / "generation_config.json", temperature=0.3, transformers_version="4.44.0")
    (source / "additional_chat_templates").mkdir()
    for name in ("tokenizer.model.v3", "preprocessor_config.json", "Notice", "additional_chat_templates/tools.jinja"):
        (source / name).write_text("{ }")
    kept = {path.relative_to(source): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    for name in ("consolidated.safetensors", "optimizer.pt", "params.json", "results.json", "README.md"):
        (source / name).write_text("{}")
    rewrite(source, output := tmp_path / "out", hs.MlpWidth(width=32), stream=stream)
    written = {path.relative_to(output): path.read_bytes() for path in output.rglob("*") if path.is_file()}
    assert written.keys() == kept.keys()
    assert {name.name for name in kept if written[name] != kept[name]} == {"config.json", "model.safetensors"}
    assert differing(source, output) == {"intermediate_size"}


def test_side_files_are_told_from_private_ones():
    sides = "tekken.json spiece.model qwen.tiktoken LICENSE-MODEL MODEL_LICENSE.md license.txt LICENSE-2.0.txt COPYING"
    others = "hf_token.txt license.key license_check.py notice.bin adapter_config.json ranker.model data/LICENSE"
    assert list(filter(is_side_file, f"{sides} {others}".split())) == sides.split()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:transformers 4 (cannot scale|refuses)")
def test_a_rope_edit_and_its_export_keep_the_older_form(family, tmp_path):
    source, slower = in_older_form(tmp_path / "source", family), hs.Rope(band="high", angle=0.5)
    stock = rewrite(source, tmp_path / "stock", slower)
    edited = rewrite(source, tmp_path / "edited", FACTORS, slower)
    rewrite(tmp_path / "edited", tmp_path / "dense", dense=True)
    for name, model in (("stock", stock), ("edited", edited), ("dense", edited)):
        assert_close(logits(hs.load(tmp_path / name, device="cpu")[0]), logits(model), atol=2e-4, rtol=1e-4)
    # Only Gemma 3's sliding layers have no older spelling.
    allowed = {"rope_scaling", "head_dim", *["rope_parameters"] * (family == "gemma3_text")}
    assert {"rope_scaling"} <= differing(source, tmp_path / "stock") <= allowed
    assert read(tmp_path / "dense" / "config.json") == read(tmp_path / "stock" / "config.json")


def test_an_older_scaling_neither_disarms_the_tripwire_nor_is_lost(tmp_path):
    source = in_older_form(tmp_path / "source", rope_scaling=LLAMA_3 | {"original_max_position_embeddings": 16})
    model = rewrite(source, tmp_path / "edited", FACTORS)
    with pytest.raises(Exception, match="edited by headshear"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "edited")
    reloaded = rewrite(tmp_path / "edited", tmp_path / "dense", dense=True)
    assert_close(logits(reloaded), logits(model), atol=2e-4, rtol=1e-4)
    assert not differing(source, tmp_path / "dense")


def test_a_tokenizer_of_sentencepiece_alone_loads_and_is_carried(tmp_path):
    tiny_model().save_pretrained(source := tmp_path / "source")
    options = {"model_type": "bpe", "vocab_size": VOCABULARY, "byte_fallback": True, "minloglevel": 2}
    lines, trained = iter(prose()[:20_000].splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=trained, num_threads=1, **options)
    (source / "tokenizer.model").write_bytes(trained.getvalue())
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    rewrite(source, tmp_path / "out", FACTORS)
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode("the value of a name")
    assert hs.load(tmp_path / "out")[1]("the value of a name", add_special_tokens=False).input_ids == expected
    assert (tmp_path / "out" / "tokenizer.model").read_bytes() == trained.getvalue()


def test_a_class_that_the_family_overrules_is_named_for_the_edited_type(tmp_path):
    source, text = save_tiny(tmp_path / "source", "qwen2"), "It's 1234 km (e\u0301).\n\n  Go"
    change(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    model = rewrite(source, tmp_path / "out", FACTORS)
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", config=model.config)
    assert ours(text).input_ids == transformers.AutoTokenizer.from_pretrained(source)(text).input_ids
    assert differing(source, tmp_path / "out", "tokenizer_config.json") == {"tokenizer_class"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("chat_template", "{{ messages }}"), ("pad_token", "<eos>"), ("padding_side", "left"), ("added", "<tool>")],
)
def test_a_tokenizer_changed_in_memory_is_saved_as_it_is(tiny, tmp_path, name, value):
    model, tokenizer = hs.load(tiny, device="cpu")
    tokenizer.add_tokens([value]) if name == "added" else setattr(tokenizer, name, value)
    write_checkpoint(model, tokenizer, tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert value in saved.get_vocab() if name == "added" else getattr(saved, name) == value


def test_configs_changed_in_memory_are_saved_and_using_a_tokenizer_is_no_change(tmp_path):
    source, output = in_older_form(tmp_path / "source"), tmp_path / "out"
    model, tokenizer = hs.load(source, device="cpu", dtype="bfloat16")
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)
    model.config.eos_token_id, model.config.rope_parameters["rope_theta"] = 7, 99.0
    model.generation_config.temperature = 0.3
    write_checkpoint(model, tokenizer, output)
    changed = {key: read(output / "config.json")[key] for key in differing(source, output)}
    assert changed == {"eos_token_id": 7, "rope_theta": 99.0, "rope_scaling": None, "torch_dtype": "bfloat16"}
    assert differing(source, output, "generation_config.json") == {"temperature"}
    assert (output / "tokenizer_config.json").read_bytes() == (source / "tokenizer_config.json").read_bytes()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stored", "claimed"), [(torch.bfloat16, "float32"), (torch.float32, "float16")])
def test_tensors_keep_their_stored_dtype(tmp_path, stored, claimed, stream):
    source = save_tiny(tmp_path / "source", dtype=stored)
    change(source / "config.json", dtype=claimed)
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["model.norm.weight"] = torch.linspace(0.5, 1.5, 48)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert load_config(source)[0].dtype == stored
    rewrite(source, tmp_path / "out", stream=stream)
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), tensors, atol=0, rtol=0)
    assert getattr(torch, read(tmp_path / "out" / "config.json")["dtype"]) == stored


def test_an_adapter_left_beside_the_weights_is_not_applied_once_it_is_ignored(tmp_path):
    source = save_tiny(tmp_path / "source")
    get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).save_pretrained(source)
    hs.save(model := hs.load(source, ignore_adapter=True)[0], tiny_tokenizer(), tmp_path / "out")
    assert torch.equal(logits(model), logits(tiny_model()))
    assert not list((tmp_path / "out").glob("adapter*"))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a sparse file")
def test_a_shard_larger_than_memory_streams(tmp_path):
    path = save_tiny(tmp_path / "source") / "model.safetensors"
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    size, end = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total), len(content) - start
    unused = {"mtp.unused": {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}}
    header = json.dumps(json.loads(content[8:start]) | unused).encode().ljust(2**14)
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[start:])
    os.truncate(path, path.stat().st_size + size)
    try:
        assert torch.equal(logits(rewrite(path.parent, tmp_path / "out", stream=True)), logits(tiny_model()))
    finally:
        path.unlink()


def test_shards_keep_to_their_limit(tiny, tmp_path, monkeypatch):
    assert writing.MAX_SHARD_BYTES < 5e9
    monkeypatch.setattr(writing, "MAX_SHARD_BYTES", 100_000)
    rewrite(tiny, tmp_path)
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in tmp_path.glob("*.safetensors")]
    assert max(sizes) <= 100_000 < sum(sizes)


@pytest.mark.parametrize("case", ["moved", "pickle", "subfolder"])
@pytest.mark.filterwarnings("ignore:The base model's folder is no longer there")
def test_a_model_in_memory_is_saved_wherever_it_came_from(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    source = save_tiny(tmp_path / "my" / "model")
    if case == "pickle":
        torch.save(tiny_model().state_dict(), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    if case == "subfolder":
        shutil.copytree(source, source / "inner")
        save_tiny(source, num_hidden_layers=1, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    model = transformers.AutoModelForCausalLM.from_pretrained("my/model", subfolder="inner" * (case == "subfolder"))
    if case == "moved":
        source.rename(tmp_path / "elsewhere")
    assert origin_of(model).is_local
    hs.save(apply(model, FACTORS), tiny_tokenizer(), "out")
    assert torch.equal(logits(hs.load("out", device="cpu")[0]), logits(model))
    results = read(tmp_path / "out" / "results.json")
    assert "file_bytes" not in results["savings"]
    assert bool(results["warnings"]) == (results["base"]["metadata"] == {"license": "unknown"}) == (case == "moved")
    assert str(tmp_path) not in json.dumps(results)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_model_built_by_its_checkpoints_own_code_can_be_edited(family, tmp_path):
    model = rewrite(save_tiny(tmp_path / "source", family), tmp_path / "out", hs.LowRank(targets="attention"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(loaded) is not type(model)
    edits = hs.LowRank(remove=0.3), hs.TopN(n=4)
    assert_close(logits(apply(loaded, *edits)), logits(apply(model, *edits)))
