"""Token ids in llama.cpp and after reading back, against those of the tokenizer that was written."""

import functools
import io
import json

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

import headshear as hs
from headshear.formats.gguf.files import read_file
from headshear.formats.gguf.format import Gguf
from headshear.formats.gguf.reading import read_config, read_tokenizer
from headshear.system.errors import HeadshearWarning, InputError

from llama_cpp import gguf_model, llama_tokens, write_gguf
from support import CHAT_TEMPLATE, prose, tiny_tokenizer

AWKWARD = (
    "Hello,  world!\n\n\n  It's 12345.678 o'clock; WE'LL  see   1 22 333 4444\t\ttabs \r\n\r\nend \n 7 "
    "naïve Ünïcödé ЖУК 日本語のテキスト ١٢٣ ½ 🦙🧑‍🚀 x\u00a0y \u2003 z (a+b)==c;\n//path/to_file.py --flag='x'?!\n"
    "<think>zzqq</think> unmergeable camelCase\\n   "
)
# As the tokenizer.json files of Llama 3 and Qwen2 spell it.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    r"\s+(?!\S)|\s+"
)
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2 = pre.ByteLevel(add_prefix_space=False)
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
BYTE_LEVEL = {
    "gpt-2": (None, GPT2, False),
    "olmo": (normalizers.NFC(), GPT2, False),
    "smollm": (None, pre.Sequence([pre.Digits(individual_digits=True), GPT2]), False),
    "llama-bpe": (None, pre.Sequence([pre.Split(Regex(WORDS), "isolated"), BYTES]), True),
    "dbrx": (None, pre.Sequence([pre.Split(Regex(WORDS), "removed", invert=True), BYTES]), False),
    "tekken": (None, pre.Sequence([pre.Split(Regex(CASED), "isolated"), BYTES]), True),
    "qwen2": (
        normalizers.NFC(),
        pre.Sequence([pre.Split(Regex(WORDS.replace("{1,3}", "")), "isolated"), BYTES]),
        False,
    ),
}
ROWS = 704


@functools.cache
def unsplit_bpe():
    """Trained on unsplit text, so its merges cross every boundary, and any wrong split changes the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = BYTES
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre.ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator([AWKWARD[at : at + 3] for at in range(len(AWKWARD))], trainers.BpeTrainer(**options))
    return backend.to_str()


def wrapped(backend, adds_bos, **options):
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options)


def byte_level(normalizer, pre_tokenizer, ignore_merges):
    description = json.loads(unsplit_bpe())
    # No merge leads to this one.
    description["model"]["vocab"]["Ġunmergeable"] = len(description["model"]["vocab"])
    description["model"]["ignore_merges"] = ignore_merges
    backend = Tokenizer.from_str(json.dumps(description))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.add_tokens(["<think>"])
    return wrapped(backend, adds_bos=ignore_merges)


@functools.cache
def trained_sentencepiece():
    file, options = io.BytesIO(), {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    lines = iter(prose()[:30_000].splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=file,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def sentencepiece_style(prefix="normalizer", every_split=True):
    trained = trained_sentencepiece()
    ids = {trained.id_to_piece(index): index for index in range(len(trained))}
    merges = [(token[:at], token[at:]) for token in ids for at in range(1, len(token))]
    merges = [pair for pair in merges if pair[0] in ids and pair[1] in ids]
    merges = merges if every_split else list({"".join(pair): pair for pair in merges}.values())
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if prefix == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme=prefix, split=False)
    return wrapped(backend, adds_bos=True, unk_token="<unk>")


@pytest.fixture(scope="module")
def model():
    return gguf_model(vocab_size=ROWS, eos_token_id=None)


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_byte_level_ids(name, model, tmp_path):
    tokenizer, text = byte_level(*BYTE_LEVEL[name]), f" {AWKWARD}</s> after<s>{AWKWARD}"
    path = write_gguf(tmp_path, model, tokenizer)
    assert read_file(path).get("tokenizer.ggml.pre") == name
    read = read_tokenizer(path)
    assert read.get_vocab() == tokenizer.get_vocab()
    assert read.encode(text + "e\u0301") == tokenizer.encode(text + "e\u0301")
    assert read.decode(read.encode(text, add_special_tokens=False)) == text
    assert llama_tokens(path, text) == tokenizer.encode(text)


def test_the_awkward_text_tells_the_pipelines_apart():
    ids = {tuple(byte_level(*parts).encode(AWKWARD, add_special_tokens=False)) for parts in BYTE_LEVEL.values()}
    # Only accents, which llama.cpp leaves as they come, tell olmo from gpt-2.
    assert len(ids) == len(BYTE_LEVEL) - 1


@pytest.mark.parametrize("prefix", ["normalizer", "first", "never"])
def test_sentencepiece_ids(prefix, model, tmp_path):
    tokenizer, text = sentencepiece_style(prefix), AWKWARD + prose()[40_000:42_000]
    path, with_specials = write_gguf(tmp_path, model, tokenizer), f" {text}</s>after <s> that"
    read = read_tokenizer(path)
    assert read.encode(with_specials) == tokenizer.encode(with_specials)
    assert read.decode(read.encode(text), skip_special_tokens=True) == text
    if prefix == "normalizer":
        assert tokenizer.encode(text) == [1, *trained_sentencepiece().encode(text)]
    # llama.cpp puts a space after every special token, or none at all.
    shared = text if prefix == "first" else with_specials
    assert llama_tokens(path, shared) == tokenizer.encode(shared)


def test_the_checkpoints_own_splitting_is_written_where_transformers_replaces_it(model, tmp_path):
    source, tokenizer = tmp_path / "source", byte_level(*BYTE_LEVEL["smollm"])
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    path = write_gguf(tmp_path / "out", *hs.load(source))
    assert read_file(path).get("tokenizer.ggml.pre") == "smollm"


def with_stripping_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: byte_level(normalizers.Lowercase(), GPT2, False), "Lowercase"),
        (lambda: byte_level(None, pre.ByteLevel(add_prefix_space=True), False), '"add_prefix_space": true'),
        (lambda: byte_level(None, GPT2, True), '"ignore_merges": true'),
        (lambda: byte_level(None, pre.Sequence([pre.Digits(), GPT2]), False), '"individual_digits": false'),
        (
            lambda: byte_level(
                None, pre.Sequence([pre.Split(Regex(WORDS.replace("3", "4")), "isolated"), BYTES]), True
            ),
            "Split",
        ),
        (lambda: sentencepiece_style(every_split=False), "not SentencePiece's"),
        (lambda: wrapped(Tokenizer(models.WordLevel({"a": 0}, "a")), False), "WordLevel"),
        (with_stripping_token, "lstrip"),
    ],
)
def test_no_pipeline_is_guessed(make, message, model):
    with pytest.raises(InputError, match=f"{message}.*--converter"):
        Gguf().check(model, make())


def test_stop_tokens_and_chat_templates_travel(tmp_path):
    model, tokenizer = gguf_model(vocab_size=ROWS), tiny_tokenizer()
    tokenizer.add_tokens(["<|eom|>", "<|turn|>", "<|more|>"], special_tokens=True)
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "tools"}
    model.generation_config.eos_token_id = [400, 0, 401]
    path = write_gguf(tmp_path, model, tokenizer)
    assert [read_file(path).get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")] == [0, 401, 400]
    assert read_config(path).eos_token_id == [0, 401, 400]
    assert read_tokenizer(path).chat_template == tokenizer.chat_template
    assert Gguf().container(model, tokenizer).file_bytes(model, {}) == path.stat().st_size
    model.generation_config.eos_token_id = [401, 402, 400]
    with pytest.warns(HeadshearWarning, match="three stop tokens.*eom"):
        Gguf().check(model, tokenizer)
