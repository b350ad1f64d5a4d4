"""Ladders, names of sizes, memory, a KL limit, speed, and the comparison with llama.cpp."""

import json
import re
import subprocess

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import headshear as hs
from headshear.compress.quantize.choosing import TOLERANCES, types_within
from headshear.compress.quantize.storage import Storage, weights_in
from headshear.compress.quantize.tags import WIDTHS, nearest_tag
from headshear.formats.gguf import files, ollama
from headshear.formats.gguf.files import read_file
from headshear.formats.gguf.format import Gguf
from headshear.formats.gguf.reading import read_model
from headshear.models.changes.skeletons import skeleton
from headshear.reports.answers import featured_answers
from headshear.reports.sizes import comparison, recommended

from llama_cpp import QUICK, exact_in_float16, gguf_model, need_llama, run_llama, save_gguf_model, write_gguf
from support import apply, cli, cli_json, logits, tiny_config, tiny_tokenizer


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_gguf_model(tmp_path_factory.mktemp("budgets") / "tiny")


def test_a_ladder_is_named_by_width_and_compared_with_llama_cpps_own_files(source, tmp_path):
    need_llama("llama-imatrix")
    flags = "--size", "105kB,q8_0,97kB", "--compare-llama-cpp", *QUICK
    results, card = cli_json("compress", source, *flags, "-o", tmp_path), (tmp_path / "README.md").read_text()
    sizes = results["sizes"]
    assert sorted(path.name for path in tmp_path.glob("*.gguf")) == sorted(size["file"] for size in sizes)
    assert sizes[0]["bytes"] <= 97_000 < sizes[1]["bytes"] <= 105_000 < sizes[2]["bytes"]
    assert sizes[0]["kl"] > sizes[1]["kl"] > sizes[2]["kl"]
    for size in sizes:
        tag = nearest_tag(size["bits_per_weight"])
        assert size["file"] == f"tiny-{size['bits_per_weight']:.2f}bpw-{tag}.gguf"
        assert read_file(tmp_path / size["file"]).get("general.file_type") == gguf.LlamaFileType[f"MOSTLY_{tag}"]
        assert f"{size['top_token_agreement']:.1%}" in card
    (described,) = (size for size in sizes if size.get("described"))
    assert described is recommended(sizes)
    assert results["scores"] == described["scores"]
    assert (tmp_path / "Modelfile").read_text().startswith(f"FROM ./{described['file']}\n")
    assert results["peers"][-1]["tag"] == "Q8_0"
    assert results["verdict"]["comparison"].count("llama.cpp") == 3
    assert "tiny-" not in card


@pytest.mark.parametrize("name", ["Q4_K_M", "IQ4_XS", "Q8_0"])
def test_a_name_is_the_size_of_llama_cpps_file(name, tmp_path):
    model = gguf_model(intermediate_size=256)
    run_llama("llama-quantize", write_gguf(tmp_path, model), tmp_path / "theirs.gguf", name)
    assert (
        Gguf().container(model, tiny_tokenizer()).named_bytes(model, name) == (tmp_path / "theirs.gguf").stat().st_size
    )


def test_the_comparison_says_plainly_when_we_are_behind():
    peers = [{"tag": "Q4_K_M", "bytes": 100, "kl": 0.04}, {"tag": "Q6_K", "bytes": 200, "kl": 0.01}]
    for size, kl, words in [
        (101, 0.02, "ahead of llama.cpp"),
        (100, 0.04, "no better than llama.cpp"),
        (150, 0.03, "behind llama.cpp, with a KL of 0.03 against 0.02 (between its Q4_K_M and Q6_K)"),
        (50, 0.3, "no file of that size"),
    ]:
        assert words in comparison([{"bytes": size, "kl": kl}], peers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 4,5GB", "a number without a unit"),
        ("--size Q4_K_X", "Did you mean"),
        ("--size 1MB,", "is not a size"),
        ("--bits 4,nan", "each must be a number"),
        ("--size 1MB --memory 1GB", "both budgets"),
        ("--bits 4,5 --prune", "for one size"),
        ("--memory 1MB", "too little at a context of 256"),
        ("--memory 1GB --format compressed-tensors", "is not known"),
        ("--size Q4_K_M --format mlx", "the name of a GGUF file"),
        ("--bits 5 --prefer speed --format mlx", "are not known"),
        ("--bits 5 --compare-llama-cpp --no-eval", "Score perplexity too"),
        ("--context 512", "Add --memory or --remove-cache"),
    ],
)
def test_a_budget_that_cannot_be_meant_is_refused_before_any_work(flags, message, source):
    assert message in " ".join(cli("compress", source, *flags.split(), "--dry-run", status=2).output.split())


@given(st.lists(st.sampled_from(["92MB", " 1.5 GiB", "q4_k_m", *WIDTHS]), min_size=1, max_size=5))
def test_a_list_of_sizes_reads_the_same_typed_or_recorded(sizes):
    typed = hs.Quantize(size=",".join(sizes))
    assert typed == hs.Quantize(size=sizes) == hs.Quantize(**typed.model_dump(exclude_none=True))
    assert typed.files == len({size.strip().upper() for size in sizes})


def test_a_model_in_memory_holds_one_size():
    with pytest.raises(hs.InputError, match="asks for 2 files"):
        apply(gguf_model(), hs.Quantize(bits=[5.0, 6.0]))


def reported_bytes(path, context, bits):
    """The sum of llama.cpp's own lines on its buffers."""
    cache = ["-fa", "on", "-fit", "off", "-v", *["-ctk", "q8_0", "-ctv", "q8_0"] * (bits == 8)]
    command = ["llama-completion", "-m", path, "-c", context, "-n", 1, "-p", "a", "-no-cnv", "--no-warmup", "-t", 1]
    # llama.cpp sometimes exits before it has printed its last lines.
    runs = (subprocess.run([*map(str, command), *cache], capture_output=True, text=True, check=True) for _ in range(20))
    said = next(done.stderr for done in runs if "compute buffer size =" in done.stderr)
    found = re.findall(r"(\S+ +(?:model|KV|RS|output|compute|rotation)) buffer size = +([\d.]+) MiB", said)
    return sum(float(size) for kind, size in found if "REPACK" not in kind) * 2**20


@pytest.mark.parametrize(("family", "bits"), [("llama", 16), ("llama", 8), ("qwen3_moe", 16)])
def test_memory_is_never_under_what_llama_cpp_reports_and_within_5_percent(family, bits, tmp_path):
    need_llama("llama-completion")
    shape = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "head_dim": 128,
        "num_hidden_layers": 8,
        "vocab_size": 16384,
    }
    more = {"norm_topk_prob": True, "moe_intermediate_size": 512} if "moe" in family else {}
    model = skeleton(tiny_config(family, **shape | more, tie_word_embeddings=True, max_position_embeddings=16384))
    model.tie_weights()
    container = Gguf().container(model, tiny_tokenizer())
    types = Storage(container, ["Q8_0"]).smallest_types(model)
    files.write_file(tmp_path / "zeros.gguf", *container.header(model, types), None)
    theirs = reported_bytes(tmp_path / "zeros.gguf", 16000, bits)
    assert theirs <= sum(container.memory(model, types, 16000, bits).values()) <= 1.05 * theirs


def test_a_memory_takes_the_small_cache_only_where_that_leaves_a_better_model(source, tmp_path):
    model = hs.load(source)[0]
    container = Gguf().container(model, tiny_tokenizer())

    def run(kind, bits):
        memory = sum(container.memory(model, Storage(container, [kind]).smallest_types(model), 256, bits).values())
        flags = "--memory", f"{memory}B", "--context", 256, *QUICK
        said = cli("compress", source, *flags, "-o", tmp_path, "--overwrite").output
        (size,) = json.loads((tmp_path / "results.json").read_text())["sizes"]
        assert size["memory_bytes"] <= memory
        assert ("-ctk q8_0" in " ".join(said.split())) == (size["cache_bits"] == 8)
        return size

    tight, roomy = run("Q4_0", 16), run("Q8_0", 16)
    assert tight["cache_bits"] == 8
    assert tight["bits_per_weight"] > 6
    assert roomy["kl"] <= tight["kl"]
    assert run("Q4_0", 8)["bits_per_weight"] < 5.5
    assert (
        cli_json("compress", source, "--memory", "1GB", *QUICK, "-o", tmp_path, "--overwrite")["sizes"][0]["cache_bits"]
        == 16
    )


def test_a_kl_limit_gives_a_file_within_it_that_could_not_be_much_smaller(source, tmp_path):
    results = cli_json("compress", source, "--max-kl", 0.004, *QUICK, "-o", tmp_path)
    found = results["findings"][-1]
    assert found["confirmed_kl"] <= 0.004
    assert any(own["held_out_kl"] > 0.004 and own["file_bytes"] > 0.94 * found["file_bytes"] for own in found["probes"])
    assert results["sizes"][0]["kl"] < 0.008


def test_speed_is_bought_within_its_tolerance():
    model = skeleton(tiny_config("llama", hidden_size=256, intermediate_size=768, num_hidden_layers=6, head_dim=64))
    storage = Storage(Gguf().container(model, tiny_tokenizer()), None)
    matrices = [matrix for group in storage.groups(model) for matrix in group]
    weights = dict(
        zip(matrices, torch.randn(len(matrices), generator=torch.Generator().manual_seed(0)).exp(), strict=True)
    )

    def error(matrix, kind):
        return float(weights[matrix]) * weights_in([matrix]) * 4**-kind.bits * (0.8 if kind.vector > 1 else 1)

    def outcome(prefer):
        types = types_within(model, storage, error, storage.bytes_at(model, 3.6), prefer)
        seconds = sum(weights_in([own]) * storage.container.seconds[types[own.name].name] for own in matrices)
        return sum(error(own, types[own.name]) for own in matrices), seconds

    (least, slowest), usual, fast = map(outcome, (None, "quality", "speed"))
    assert usual[0] <= (1.002 + TOLERANCES["quality"]) * least
    assert usual[0] < fast[0] <= (1.002 + TOLERANCES["speed"]) * least
    assert fast[1] < 0.8 * usual[1] < 0.8 * slowest


def test_stock_windows_are_written_as_granite_swa_and_counted_as_llama_cpp_holds_them(tmp_path):
    model = exact_in_float16(gguf_model(num_hidden_layers=4, max_position_embeddings=2048))
    window = hs.Window(remove=0.3, stock=True, context=2048, samples=1)
    hs.save(apply(model, window, hs.Quantize(types="Q8_0")), tiny_tokenizer(), tmp_path)
    results, file = json.loads((tmp_path / "results.json").read_text()), read_file(next(tmp_path.glob("*.gguf")))
    size, sliding = (file.get(f"granite_swa.attention.sliding_window{key}") for key in ("", "_pattern"))
    held = sum(-(-(size + 512) // 256) * 256 if slides else 2048 for slides in sliding)
    assert 0.3 <= results["savings"]["cache_bytes"]["share_removed"] == pytest.approx(1 - held / 4 / 2048)
    text = torch.randint(2, 400, (1, size + 40))
    torch.testing.assert_close(logits(read_model(file.path, "cpu"), text), logits(model, text), atol=1e-3, rtol=1e-3)


def test_ollama_gets_the_default_system_prompt_and_the_sampling(tmp_path):
    model, tokenizer = gguf_model(), tiny_tokenizer()
    model.generation_config.top_k, model.generation_config.repetition_penalty = 20, 1.05
    assert ollama.default_system_prompt(tokenizer) is None
    tokenizer.chat_template = (
        "{{ '<system>Be kind.\nBe brief.' if messages[0].role != 'system' }}" + tokenizer.chat_template
    )
    path = write_gguf(tmp_path, model, tokenizer)
    lines = [
        f"FROM ./{path.name}",
        'SYSTEM """Be kind.',
        'Be brief."""',
        "PARAMETER repeat_penalty 1.05",
        "PARAMETER top_k 20",
    ]
    assert (tmp_path / "Modelfile").read_text().splitlines() == lines
    assert (tmp_path / "system").read_text() == "Be kind.\nBe brief."
    assert json.loads((tmp_path / "params").read_text()) == {"repeat_penalty": 1.05, "top_k": 20}


def test_featured_answers_are_typical_and_their_code_is_code():
    answer = "Use <b>this</b>:\n```python\ndef f():\n    return `1`\n```\n# Done"
    rows = [{"prompt": f"P{kl}", "answer": answer, "loops": False, "stops": True, "kl": kl} for kl in range(9)]
    page = MarkdownIt("commonmark").render(featured_answers({"answers": rows}))
    assert re.findall(r"P(\d)", page) == ["3", "4", "5"]
    assert "<pre><code>def f():\n    return `1`\n</code></pre>" in page
    assert not re.search("<b>|<h1>", page)


def test_code_that_the_model_left_unfenced_keeps_its_indentation():
    code = "def f(x):\n    y = x\n\n    return y"
    row = {"prompt": "Code?", "answer": f"Steps:\n  - one\n\n{code}\n\nDone.", "stops": True, "loops": False}
    page = MarkdownIt("commonmark").render(featured_answers({"answers": [row]}))
    assert f"<pre><code>{code}\n</code></pre>" in page
    assert page.count("<pre>") == 1
