"""Files that headshear did not write, and damaged ones. Round trips are tested where the files are written."""

import contextlib
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headshear.formats.gguf.files import Entry, read_file, typed, write_file
from headshear.formats.gguf.reading import read_config, read_model, read_tokenizer, tensor_types
from headshear.system.errors import InputError

from llama_cpp import gguf_model, logit_error, run_llama, write_gguf


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("whole"), gguf_model())


def rewritten(source, path, changes, without=()):
    """A change to None removes the key."""
    file = read_file(source)
    fields = {key: field for key, field in file.fields.items() if key not in changes} | typed(changes)
    tensors = {name: file.values(name).numpy() for name in file.entries if not name.endswith(without)}
    entries = [Entry(name, values.shape, "F32", values.nbytes) for name, values in tensors.items()]
    write_file(path, fields, entries, tensors.values())
    return path


def test_llama_cpps_own_quantisation_is_read(whole, tmp_path):
    path = tmp_path / "theirs.gguf"
    run_llama("llama-quantize", "--output-tensor-type", "bf16", whole, path, "Q4_1", 1)
    assert set(tensor_types(path).values()) == {"Q4_1", "BF16"}
    model = read_model(path, "cpu")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert logit_error(path, model) < 0.04 < logit_error(path, gguf_model())


def test_what_a_file_leaves_out_has_llama_cpps_default(whole, tmp_path):
    left_out = dict.fromkeys(["llama.rope.freq_base", "llama.rope.dimension_count", "llama.vocab_size"])
    changes = left_out | {"llama.attention.sliding_window": 4, "llama.rope.scale_linear": 2.0}
    path = rewritten(whole, tmp_path / "old.gguf", changes, without=("attn_output.bias", "ffn_up.bias"))
    assert logit_error(path, read_model(path, "cpu")) < 0.004


@pytest.mark.parametrize(
    ("changes", "without", "message"),
    [
        ({"general.architecture": "mamba"}, (), "architecture is 'mamba'"),
        ({"llama.expert_count": 8}, (), "no blk.0.ffn_down_exps"),
        ({"split.count": 3}, (), "is one of 3 parts"),
        ({"llama.block_count": 4_000_000_000}, (), "4000000000 layers"),
        ({"llama.block_count": 1}, (), "no place for its blk.1"),
        ({"llama.embedding_length": None}, (), "embedding_length is None"),
        ({"llama.attention.head_count_kv": [2, 0]}, (), r"head_count_kv is \[2, 0\]"),
        ({"llama.feed_forward_length": 64}, (), "has the shape"),
        ({"llama.rope.scaling.type": "other"}, (), "RoPE scaling"),
        ({}, ("1.ffn_up.weight",), "no blk.1.ffn_up.weight"),
    ],
)
def test_an_unsupported_model_is_refused(changes, without, message, whole, tmp_path):
    with pytest.raises(InputError, match=message):
        read_config(rewritten(whole, tmp_path / "odd.gguf", changes, without))


@pytest.mark.parametrize(("key", "value"), [("pre", "deepseek-v3"), ("pre", None), ("model", "t5")])
def test_an_unknown_tokenizer_is_not_guessed(key, value, whole, tmp_path):
    with pytest.raises(InputError, match=f"tokenizer is {value!r}"):
        read_tokenizer(rewritten(whole, tmp_path / "odd.gguf", {f"tokenizer.ggml.{key}": value}))


def test_a_damaged_file_is_refused(whole, tmp_path):
    data, path = whole.read_bytes(), tmp_path / "damaged.gguf"
    for damaged, message in [
        (b"", "empty"),
        (b"version https://git-lfs", "does not begin with GGUF"),
        (data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (data[:8] + struct.pack("<Q", 2**60) + data[16:], "limit"),
        (data[:3000], "cut short|past its end"),
        (data[:-100], "ends before output.weight"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            read_model(path, "cpu")
    with pytest.raises(InputError, match="directory"):
        read_config(tmp_path)


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=2))
def test_a_changed_header_is_read_or_refused_cleanly(whole, changes):
    data, path = bytearray(whole.read_bytes()), whole.with_name("changed")
    for place, byte in changes:
        data[int(place**3 * (len(data) - sum(own.bytes for own in read_file(whole).entries.values())))] = byte
    path.write_bytes(data)
    for read in (read_config, read_tokenizer):
        with contextlib.suppress(InputError):
            assert read(path).vocab_size == 400
