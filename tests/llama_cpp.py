"""Tiny models that a GGUF file can hold, and llama.cpp's own answers for such a file."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import pytest
import torch

import headshear as hs
from headshear.formats.gguf.format import Gguf
from headshear.models.changes.installing import install
from headshear.models.changes.plans import Plan

from support import tiny_model, tiny_tokenizer

PROMPT = "The function returns a new list, and the class of each object in it is the type of the first argument."
# Flags that make a run on a tiny model quick.
QUICK = ("--calibration", "pydoc", "--mix-share", 0, "--samples", 4, "--seq-len", 32, "--tasks", "perplexity")
_WIDTHS = {"hidden_size": 64, "intermediate_size": 96}
# What llama.cpp would get wrong of the usual tiny models.
_TRAITS = {
    "llama": {"head_dim": 32},
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 32},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "shared_intermediate_size": 96},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"head_dim": 32, "norm_topk_prob": True},
    "olmoe": {"num_key_value_heads": 4},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16},
}


def gguf_model(family="llama", **overrides):
    """Its widths are multiples of 32. For the K types, pass a hidden_size or intermediate_size of 256."""
    return tiny_model(family, **_WIDTHS | _TRAITS.get(family, {}) | overrides)


def exact_in_float16(model):
    """So that a file of 16-bit matrices holds the very same model."""
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    return model


def narrowed(model, widths):
    """Keeps the first neurons of each gated MLP."""
    plan = Plan()
    for index, (layer, width) in enumerate(zip(model.model.layers, widths, strict=True)):
        kept = {
            f"mlp.{name}": values[:, :width] if name == "down_proj.weight" else values[:width]
            for name, values in layer.mlp.named_parameters()
            if name != "down_proj.bias"
        }
        plan.add(index, {"mlp": width}, kept)
    install(model, plan)
    return model


def save_gguf_model(folder, family="llama", **overrides):
    """A checkpoint, whose tokenizer splits text as GPT-2's does."""
    gguf_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def write_gguf(folder, model, tokenizer=None, rounded=None, template=None):
    """The path of the one file that is written."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    quantized = hs.QuantizedModel(model, rounded or {})
    return Gguf(template=template).write(quantized, tokenizer or tiny_tokenizer(), Path(folder))[0]


def need_llama(program="llama-results"):
    if shutil.which(program) is None:
        pytest.skip(f"llama.cpp's {program} is not on PATH")


def run_llama(program, *arguments, text=""):
    need_llama(program)
    result = subprocess.run([program, *map(str, arguments)], input=text.encode(), capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode()


def llama_tokens(path, text):
    """With the BOS token if the file asks for it, and with special tokens recognised."""
    return json.loads(
        run_llama("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text)
    )


def llama_logits(path, prompt=PROMPT, context=256):
    """The prompt's token ids [1, tokens] and their logits [1, tokens, vocabulary], with a float32 KV cache."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.gguf")
        options = f"-t 1 -c {context} -fa off -ctk f32 -ctv f32 -fit off".split()
        run_llama("llama-results", "-m", path, "-p", prompt, "--output", results, *options)
        found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].long().reshape(1, -1), found["logits"].reshape(1, found["tokens"].numel(), -1)


@torch.no_grad()
def logit_error(path, model, **options):
    """How far llama.cpp's logits for the file are from the model's, as a share of their size.

    Expect about 0.001 for 16-bit matrices, and 0.02 for block types, for which llama.cpp rounds the inputs to 8 bits.
    """
    token_ids, theirs = llama_logits(path, **options)
    ours = model(token_ids).logits.float()
    return float((theirs - ours).norm() / ours.norm())
