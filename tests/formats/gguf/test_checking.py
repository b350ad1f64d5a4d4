"""The check in llama.cpp that ends a run, and the converter as a real subprocess."""

import io
import json

import pytest
import sentencepiece
import torch

import headshear as hs
from headshear.formats.gguf import checking, files, table
from headshear.formats.gguf.files import read_file, typed

from llama_cpp import QUICK, exact_in_float16, gguf_model, need_llama, save_gguf_model, write_gguf
from support import cli, cli_json, prose, tiny_tokenizer


def rewritten(path, **changes):
    file = read_file(path)
    data = (own.numpy() for own in file.data.values())
    files.write_file(
        other := path.with_name("other.gguf"), file.fields | typed(changes), [*file.entries.values()], data
    )
    return other


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.ggml.pre": "llama-bpe"}, "splits a text into other tokens"),
        ({"llama.rope.freq_base": 3000.0}, "logits in llama.cpp are"),
        ({"tokenizer.ggml.eos_token_id": 7}, "does not stop at <end-of-all>"),
        ({"tokenizer.ggml.add_eos_token": True}, "starts or ends a text with other tokens"),
        ({"llama.block_count": 3}, "llama-results failed"),
    ],
)
def test_each_kind_of_mismatch_is_caught(changes, message, tmp_path):
    need_llama()
    model, tokenizer = exact_in_float16(gguf_model(vocab_size=416)), tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end-of-all>"})
    path = write_gguf(tmp_path, model, tokenizer)
    assert checking.checked(path, model, tokenizer).startswith("Checked in llama.cpp")
    with pytest.raises(hs.RunError, match=message):
        checking.checked(rewritten(path, **changes), model, tokenizer)


def test_a_mismatch_fails_the_run_and_keeps_the_file(tmp_path, monkeypatch):
    need_llama()
    source, stock = save_gguf_model(tmp_path / "source"), table.tokenizer_fields
    monkeypatch.setattr(table, "tokenizer_fields", lambda *both: stock(*both) | {"tokenizer.ggml.pre": "llama-bpe"})
    said = cli("compress", source, "--bits", 6, *QUICK, "-o", tmp_path / "out", status=1).output
    assert "failed its check in llama.cpp" in " ".join(said.split())
    assert not (tmp_path / "out").exists()
    assert len(list(tmp_path.glob("out-kept-1/*.gguf"))) == 1
    monkeypatch.setenv("PATH", "")
    results = cli_json("compress", source, "--bits", 6, *QUICK, "-o", tmp_path / "out")
    assert "was not checked in llama.cpp" in results["verdict"]["runtime"]


def test_the_environment_names_the_converter_for_a_sentencepiece_model(checkout, tmp_path, monkeypatch):
    source, pieces = tmp_path / "source", io.BytesIO()
    gguf_model("gemma", vocab_size=400).to(torch.bfloat16).save_pretrained(source)
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "pad_id": 3, "pad_piece": "<pad>"}
    options |= {"bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": ["<mask>"]}
    lines = iter(prose()[:30_000].splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=pieces, vocab_size=400, **options)
    (source / "tokenizer.model").write_bytes(pieces.getvalue())
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GemmaTokenizer"}))
    monkeypatch.setenv("LLAMA_CPP_DIR", str(checkout))
    results = cli_json("compress", source, "--bits", 8, *QUICK, "-o", tmp_path / "out")
    assert read_file(tmp_path / "out" / results["sizes"][0]["file"]).get("tokenizer.ggml.model") == "llama"
    assert results["sizes"][0]["kl"] < 0.01
