"""A file is written to chat as its checkpoint does, and is scored as llama.cpp would run it."""

import copy
import io

import gguf
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import processors

import headshear as hs
from headshear.formats.gguf.files import read_file, typed, write_file
from headshear.formats.gguf.special_tokens import STOPS

from llama_cpp import gguf_model, llama_tokens, run_llama, save_gguf_model, write_gguf
from support import CHAT_TEMPLATE, VOCABULARY, prose, rewrite_json, tiny_tokenizer

CHAT, TEXT = {"task": "chat", "limit": 6, "max_new_tokens": 4}, {"task": "perplexity", "samples": 2, "seq_len": 32}
KL, CUT_OFF = "KL to the original (chat)", "answers that never stop (chat)"
MARKED = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>{% endfor %}assistant:"


def changed(path, **changes):
    """A copy of the file with other tokenizer.* values. None removes one."""
    file, keys = read_file(path), {f"tokenizer.{key.replace('__', '.')}": value for key, value in changes.items()}
    fields = {key: field for key, field in file.fields.items() if key not in keys} | typed(keys)
    data = (tensor.data for tensor in gguf.GGUFReader(path).tensors)
    write_file(other := path.parent.with_name("changed.gguf"), fields, list(file.entries.values()), data)
    return other


@pytest.fixture
def pair(tmp_path):
    source = save_gguf_model(tmp_path / "source")
    return source, write_gguf(tmp_path / "out", *hs.load(source))


def scored(file, source):
    with pytest.warns(hs.HeadshearWarning) as caught:
        result = hs.score(file, [CHAT, TEXT], baseline=source)
    assert result.scores["KL to the original (pydoc)"].value < 1e-4
    return result.scores, " ".join(str(warning.message) for warning in caught)


def test_a_faithful_file_scores_as_its_checkpoint_without_a_word(pair):
    result = hs.score(pair[1], [CHAT, TEXT], baseline=pair[0])
    assert (result.scores[KL].value < 1e-4, result.results["warnings"]) == (True, [])


@pytest.mark.parametrize(
    "changes",
    [{"chat_template": "hello"}, {"chat_template": None}, {"ggml__add_bos_token": True}, {"ggml__add_eos_token": True}],
    ids=str,
)
def test_a_files_own_way_of_prompting_shows_in_its_scores(changes, pair):
    scores, warnings = scored(changed(pair[1], **changes), pair[0])
    assert scores[KL].value > 0.01
    assert "6 of 6 chat prompts come out as other tokens" in warnings


@pytest.mark.parametrize(("name", "told"), [(None, "not checked"), ("new", "not checked"), ("qwen2", "other tokens")])
def test_another_pre_tokenizer_is_reported_and_the_file_still_scored(name, told, pair):
    scores, warnings = scored(changed(pair[1], ggml__pre=name), pair[0])
    assert told in warnings
    assert KL in scores


def test_respelled_and_spare_tokens_leave_the_vocabulary_the_same(tmp_path):
    source = save_gguf_model(tmp_path / "source", vocab_size=VOCABULARY + 1)
    (tokenizer := copy.deepcopy(tiny_tokenizer())).add_tokens(["▁▁▁▁", "<spare>"])
    tokenizer.save_pretrained(source)
    file = write_gguf(tmp_path / "out", *hs.load(source))
    tokens = [token.replace("▁", " ") for token in read_file(file).get("tokenizer.ggml.tokens")]
    with pytest.warns(hs.HeadshearWarning, match="other tokens"):
        assert KL in hs.score(changed(file, ggml__tokens=tokens), [CHAT], baseline=source).scores


@pytest.fixture
def terse(tmp_path):
    """Its every answer is the template's marker, which is the fifth stop and in no config."""
    tokenizer, model = copy.deepcopy(tiny_tokenizer()), gguf_model(vocab_size=VOCABULARY + 1)
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    tokenizer.chat_template, model.generation_config.eos_token_id = MARKED, [0, 5, 6]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[VOCABULARY, 0] = 5
    model.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    with pytest.warns(hs.HeadshearWarning, match="three stop tokens"):
        return tmp_path / "source", write_gguf(tmp_path / "out", model, tokenizer)


def test_the_end_of_a_turn_is_among_the_files_stops(terse):
    assert hs.score(terse[1], [CHAT], baseline=terse[0]).scores[CUT_OFF].value == 0
    printed = run_llama("llama-completion", "-m", terse[1], "-t", 1, "-n", 4, "--temp", 0, "-p", "hi", "-no-cnv")
    assert "[end of text]" in printed


def test_a_file_that_would_never_stop_is_scored_so(terse):
    score = hs.score(changed(terse[1], ggml__eot_token_id=None), [CHAT], baseline=terse[0]).results["scores"][CUT_OFF]
    assert (score["baseline"], score["value"], score["label"]) == (0, 1, "answers cut off at 4 tokens")


def test_an_eos_that_only_config_json_names_is_a_stop(tmp_path):
    rewrite_json((source := save_gguf_model(tmp_path / "source")) / "config.json", eos_token_id=7)
    assert 7 in map(read_file(write_gguf(tmp_path / "out", *hs.load(source))).get, STOPS)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, "{{ bos_token }}" + CHAT_TEMPLATE])
def test_llama_cpp_reads_a_chat_prompt_as_transformers_does(template, tmp_path):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template, tokenizer.bos_token = template, (end := tokenizer.eos_token)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{end} $A {end}", special_tokens=[(end, 0)]
    )
    messages, file = [{"role": "user", "content": "hi"}], write_gguf(tmp_path, gguf_model(), tokenizer)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    # llama.cpp takes the template's BOS off, if it adds one itself.
    assert llama_tokens(file, "<user>hi<assistant>") == expected


@pytest.mark.parametrize(("added", "refused"), [(["▁the"], False), (["▁kitabu"], True), (["    ", "▁▁▁▁"], True)])
def test_added_pieces_split_as_in_the_tokenizer_or_are_refused(added, refused, tmp_path):
    options = {"model_type": "bpe", "vocab_size": 384, "byte_fallback": True, "normalization_rule_name": "identity"}
    lines, pieces = iter(prose()[:20000].splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=pieces, minloglevel=2, **options)
    (tmp_path / "tokenizer.model").write_bytes(pieces.getvalue())
    (tokenizer := transformers.LlamaTokenizer.from_pretrained(tmp_path)).add_tokens(added)
    if refused:
        with pytest.raises(hs.InputError, match="added token"):
            write_gguf(tmp_path / "out", gguf_model(), tokenizer)
    else:
        file = write_gguf(tmp_path / "out", gguf_model(), tokenizer)
        assert llama_tokens(file, "the other theory") == tokenizer.encode("the other theory")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"chat_template": "hi"}, "chat template"),
        ({"ggml__eos_token_id": 9}, "EOS"),
        ({"ggml__merges": ["a b"]}, "merges"),
    ],
)
def test_a_template_of_another_tokenizer_is_refused(changes, named, pair, tmp_path):
    with pytest.raises(hs.InputError, match=named):
        write_gguf(tmp_path / "again", *hs.load(pair[0]), template=changed(pair[1], **changes))


def test_only_known_keys_of_a_template_are_copied(pair, tmp_path):
    file, keys = read_file(pair[1]), ("general.name", "general.url", "general.license", "llama.note", "tokenizer.path")
    data = (tensor.data for tensor in gguf.GGUFReader(pair[1]).tensors)
    fields = file.fields | typed(dict.fromkeys(keys, "/home/zqsecret/model"))
    write_file(template := tmp_path / "template.gguf", fields, list(file.entries.values()), data)
    assert write_gguf(tmp_path / "again", *hs.load(pair[0]), template=template).read_bytes().count(b"zqsecret") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_template_that_our_reader_cannot_split_by_gives_a_scored_folder(stream, pair, tmp_path, monkeypatch):
    # llama.cpp would not know that name either.
    monkeypatch.setenv("PATH", "")
    flags = {"types": "Q8_0", "samples": 8, "seq_len": 64, "calibration": "pydoc", "mix_share": 0, "stream": stream}
    with pytest.warns(hs.HeadshearWarning) as caught:
        result = hs.compress_model(
            pair[0], **flags, tasks=[CHAT], template=changed(pair[1], ggml__pre="new"), output=tmp_path / "again"
        )
    assert result.scores[KL].value < 0.01
    assert any("not checked" in str(warning.message) for warning in caught)


def test_the_file_has_the_models_sampling_licence_and_base(tmp_path):
    source = save_gguf_model(tmp_path / "source")
    rewrite_json(source / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: org/base\ntags: [headshear]\n---\n")
    fields = gguf.GGUFReader(write_gguf(tmp_path / "out", *hs.load(source))).fields
    keys = ("sampling.temp", "sampling.top_k", "license", "base_model.0.name")
    assert [fields[f"general.{key}"].contents() for key in keys] == [pytest.approx(0.6), 20, "mit", "base"]
    assert fields["general.sampling.top_k"].types == [gguf.GGUFValueType.INT32]


def test_a_type_newer_than_the_gguf_package_is_named(pair):
    whole, name = pair[1].read_bytes(), b"token_embd.weight"
    place = whole.index(name) + len(name) + 4 + 2 * 8
    pair[1].write_bytes(whole[:place] + bytes([200]) + whole[place + 1 :])
    with pytest.raises(hs.InputError, match="type 200, which the gguf package does not know"):
        read_file(pair[1])
