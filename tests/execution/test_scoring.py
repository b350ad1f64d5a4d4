"""Perplexity, KL, sampling and the CPU kernels, against stock transformers and torch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close
from transformers import LlamaConfig

import headshear as hs
from headshear.calibration.decoding import sample_sequences, samples_at_once
from headshear.execution import cpu_kernels
from headshear.execution import logits as scoring
from headshear.execution.cpu_kernels import CpuKernels, fast_linear, tiled_attention
from headshear.models.changes.skeletons import skeleton
from headshear.system.devices import is_finite
from headshear.system.options import Compute

from support import FAMILIES, logits, prose, tiny_model, tiny_tokenizer, tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_perplexity_is_the_stock_models_over_the_first_windows(family, monkeypatch):
    monkeypatch.setattr(scoring, "CPU_TILE_TOKENS", 150)
    monkeypatch.setattr(scoring, "_TILE_ROWS", 70)
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    windows = torch.tensor(tokenizer(prose()[:5000]).input_ids[:200]).view(5, 40)
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert hs.perplexity(model, tokenizer, samples=5, seq_len=40, bos=False) == pytest.approx(expected, rel=1e-5)
    narrow = hs.perplexity(model, tokenizer, samples=5, seq_len=40, bos=False, dtype="bfloat16")
    assert narrow == pytest.approx(expected, rel=0.01)
    assert_close(model.state_dict(), tiny_model(family).state_dict(), atol=0, rtol=0)


def test_divergence_is_torchs_and_zero_against_itself(monkeypatch):
    monkeypatch.setattr(scoring, "CPU_TILE_TOKENS", 150)
    models = tiny_model("gemma2"), tiny_model("gemma2", seed=1)
    ours, theirs = (scoring.predict(model, tokens(), Compute(), targets=5) for model in models)
    expected = functional.kl_div(
        *(logits(m)[:, -6:-1].log_softmax(-1) for m in models), reduction="none", log_target=True
    )
    assert_close(scoring.score(ours, theirs)[1], expected.sum(-1))
    assert not scoring.score(ours, ours)[1].any()


def test_nan_fails_the_run():
    model = tiny_model()
    model.lm_head.weight.data[7, 0] = torch.nan
    with pytest.raises(hs.RunError, match="NaN"):
        hs.perplexity(model, tiny_tokenizer(), samples=1)


@given(st.integers(0, 99), st.integers(2, 400))
def test_evenly_spread_noise_draws_each_token_in_proportion(seed, size):
    weights = torch.rand(size, generator=torch.Generator().manual_seed(seed)) ** 4
    weights[1:][weights[1:] < 0.1] = 0
    drawn = scoring.sample_rows(weights[None] / weights.sum(), (torch.arange(5000)[None] + 0.5) / 5000)
    counts = torch.bincount(drawn[0], minlength=size)
    assert_close(counts.float(), 5000 * weights / weights.sum(), atol=1.1, rtol=0)
    assert not counts[weights == 0].any()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_neox"])
def test_sampled_text_follows_the_uncached_model(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    tokenizer.chat_template = None
    windows = sample_sequences(model, tokenizer, 3, 12, Compute(seed=4))
    noise = torch.rand(3, 12, generator=torch.Generator().manual_seed(4))
    cumulative = logits(model, functional.pad(windows, (1, -1))).softmax(-1).cumsum(-1)
    assert torch.equal((cumulative < noise[..., None]).sum(-1), windows)


@pytest.mark.parametrize(("gigabytes", "rows"), [(4, 10), (12, 19), (64, 34)])
def test_more_weights_are_sampled_in_more_rows_as_memory_allows(gigabytes, rows, monkeypatch):
    monkeypatch.setenv("HEADSHEAR_MEMORY_GB", str(gigabytes))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    model = skeleton(LlamaConfig(**sizes, vocab_size=49152, tie_word_embeddings=True, dtype="bfloat16"))
    assert samples_at_once(model, torch.device("cpu"), torch.float32, 256) == rows


def test_a_chat_models_own_text_opens_as_prose_does():
    tokenizer = tiny_tokenizer()
    first, second = tokenizer.batch_decode(sample_sequences(tiny_model(), tokenizer, 2, 24, Compute()))
    assert first.startswith("The history of")
    assert second.startswith("In 19")


@pytest.mark.parametrize("masked", [False, True])
def test_tiled_attention_and_its_gradient_are_torchs(masked):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 300, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril().triu(-50) if masked else None
    ours = tiled_attention(*inputs, mask, not masked, 0.3).float()
    theirs = functional.scaled_dot_product_attention(*inputs, mask, is_causal=not masked, scale=0.3, enable_gqa=True)
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (ours, theirs)]
    for got, expected in [(ours, theirs), *zip(*gradients, strict=True)]:
        assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("mask_heads", [None, 1, 4])
@pytest.mark.parametrize("native", [(), (torch.bfloat16,)])
def test_a_decoding_steps_attention_is_torchs(mask_heads, native, monkeypatch):
    monkeypatch.setattr("headshear.execution.cpu_kernels.native_dtypes", lambda _: native)
    torch.manual_seed(0)
    inputs = [torch.randn(3, 4, 1, 8).bfloat16(), *torch.randn(2, 3, 2, 40, 8).bfloat16()[..., :25, :]]
    mask = mask_heads and torch.rand(3, mask_heads, 1, 25) < 0.6
    expected = functional.scaled_dot_product_attention(*(x.float() for x in inputs), mask, enable_gqa=True)
    with CpuKernels(torch.bfloat16):
        found = functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_large_linear_on_one_thread_is_linear(with_gradient, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_wide_vectors", lambda: True)
    inputs, weight, bias = torch.randn(2, 70, 256, requires_grad=with_gradient), torch.randn(256, 256), torch.randn(256)
    found = fast_linear(inputs, weight, bias)
    assert_close(found, functional.linear(inputs, weight, bias), atol=1e-4, rtol=1e-4)
    assert found.requires_grad == with_gradient


def test_linear_as_a_convolution_is_linear(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(cpu_kernels, "has_wide_vectors", lambda: True)
    inputs, weight, bias = torch.randn(3, 70, 9), torch.randn(5, 9), torch.randn(5)
    assert_close(fast_linear(inputs, weight, bias), functional.linear(inputs, weight, bias))
    vocabulary = torch.randn(2**14, 9)
    assert_close(fast_linear(inputs, vocabulary), functional.linear(inputs, vocabulary))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found_anywhere(dtype, bad):
    assert is_finite(torch.ones(1001, dtype=dtype))
    assert is_finite(torch.ones(0, dtype=dtype))
    for place in (0, 1, 500, 1000):
        assert not is_finite(torch.ones(1001, dtype=dtype).index_fill(0, torch.tensor(place), bad))
