"""Tiny random models of every family, and helpers that the tests share."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from typer.testing import CliRunner

import headshear as hs
from headshear.cli.app import app
from headshear.compress.quantize.block_types import QuantizedMatrix
from headshear.compress.quantize.lattices import LatticeType
from headshear.data.sources import find_source
from headshear.formats.registry import FORMATS
from headshear.runtime.families import default_attention, stock_class, stock_config

FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY = 400
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
CALIBRATION = hs.Calibration(text="pydoc", samples=8, seq_len=48, sampled=0, mix_share=0.0)
BLOCK_TYPES = {kind.name: kind for format in FORMATS.built_in.values() for kind in format.types}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 1,
    "initializer_range": 0.12,
}
_GROUPED = {"num_key_value_heads": 2}
_MIXED_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# Between them: biases, Q/K norms, fused QKV, partial rotary, sliding windows, soft caps and an unusual head_dim.
_TRAITS = {
    "llama": _GROUPED | {"head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": _GROUPED | {"sliding_window": 6},
    "mixtral": _GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma": {"num_key_value_heads": 1, "head_dim": 16},
    "gemma2": _GROUPED
    | _MIXED_WINDOWS
    | {"head_dim": 16, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GROUPED | _MIXED_WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 8},
    "phi3": _GROUPED | {"original_max_position_embeddings": 256},
    "olmo2": _GROUPED,
    "gpt_neox": {"rotary_pct": 0.5},
}
# The families that most tests cross.
FAMILIES = tuple(_TRAITS)

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SCALED = {"logits_scaling": 3.0, "residual_multiplier": 0.4, "embedding_multiplier": 5.0, "attention_multiplier": 0.2}
_MAMBA = {"mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_n_heads": 8}
_LINEAR = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
_TRAITS |= {
    "qwen3_moe": _GROUPED | _EXPERTS | {"head_dim": 16},
    "qwen2_moe": _GROUPED | _SHARED_EXPERT | {"mlp_only_layers": [0]},
    "olmoe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _GROUPED
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    "ministral": _GROUPED | _MIXED_WINDOWS | {"head_dim": 16},
    "olmo3": _GROUPED | _MIXED_WINDOWS,
    "stablelm": _GROUPED | {"partial_rotary_factor": 0.5, "use_qkv_bias": True, "qk_layernorm": True},
    "starcoder2": _GROUPED | {"sliding_window": 6},
    "granite": _GROUPED | _SCALED,
    "granitemoehybrid": _GROUPED
    | _SCALED
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "shared_intermediate_size": 64, "tie_word_embeddings": True},
    "granite_swa": _GROUPED | _SCALED | _MIXED_WINDOWS | {"attention_bias": True},
    "cohere": _GROUPED | {"logit_scale": 0.5, "use_qk_norm": True},
    "phi": _GROUPED,
    "glm4": _GROUPED | {"head_dim": 16},
    "smollm3": _GROUPED | {"no_rope_layers": [0, 1]},
    "exaone4": _GROUPED | {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": _GROUPED
    | {"head_dim": 16}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.3}
        | {"original_max_position_embeddings": 8}
    },
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_next": _GROUPED | _SHARED_EXPERT | _LINEAR | {"partial_rotary_factor": 0.75},
    "nemotron_h": _GROUPED
    | {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4, "head_dim": 16, "n_routed_experts": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    "gpt_oss": _GROUPED | _MIXED_WINDOWS | _LOCAL_EXPERTS | {"head_dim": 16},
    "gemma4": _GROUPED
    | {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "head_dim": 16, "global_head_dim": 32, "sliding_window": 6}
    | {"layer_types": ["sliding_attention", "full_attention"] * 3, "final_logit_softcapping": 4.0}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32},
    "gemma3": _TRAITS["gemma3_text"],
    "mistral3": _GROUPED | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
    "idefics3": _GROUPED | {"model_type": "llama"},
    "qwen2_5_vl": _GROUPED | {"rope_parameters": _THREE_AXES},
    "qwen3_vl": _GROUPED | {"head_dim": 12, "rope_parameters": _THREE_AXES},
    "qwen3_5": _GROUPED | _LINEAR | {"rope_parameters": _THREE_AXES | {"partial_rotary_factor": 0.75}},
}
TYPES = tuple(_TRAITS)
# These are tried only where a runtime has its own code for them.
_TRAITS |= {"gemma4_text": _TRAITS["gemma4"], "qwen3_5_text": _TRAITS["qwen3_5"]}
_TRAITS["granitemoe"] = _GROUPED | _SCALED | _LOCAL_EXPERTS
_TRAITS["deepseek_v3"] = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
_TRAITS["deepseek_v3"] |= {"topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 32, "q_lora_rank": 32}
_TRAITS["deepseek_v3"] |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4}
_TRAITS |= {"qwen3_5_moe_text": _TRAITS["qwen3_5"] | _SHARED_EXPERT}

# What surrounds the text model of a wrapper. Its image tokens are none that `tokens` draws.
IMAGE_TOKEN = VOCABULARY - 1
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
_QWEN_TOKENS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 1000, "vision_start_token_id": 1001}
WRAPPERS = {
    "gemma3": {"vision_config": _TOWER, "mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    "gemma4": {"image_token_id": IMAGE_TOKEN},
    "mistral3": {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8}, "image_token_index": IMAGE_TOKEN},
    "idefics3": {"vision_config": _TOWER, "image_token_id": IMAGE_TOKEN, "pad_token_id": 1},
    "qwen2_5_vl": {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [0]}} | _QWEN_TOKENS,
    "qwen3_vl": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}} | _QWEN_TOKENS,
    "qwen3_5": {"vision_config": _QWEN_TOWER} | _QWEN_TOKENS,
}


@functools.cache
def prose():
    return "".join(find_source("pydoc", "evaluation").pieces(None))


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<eos>", "<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([prose()[:50_000]], trainer)
    return tokenizer


def tiny_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_trained_tokenizer()),
        bos_token="<eos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_config(family, **overrides):
    values = copy.deepcopy(_COMMON | _TRAITS.get(family, {}) | overrides)
    if family in WRAPPERS:
        values = copy.deepcopy(WRAPPERS[family]) | {"text_config": values}
        if family.startswith("qwen"):
            values["vision_config"]["out_hidden_size"] = values["text_config"]["hidden_size"]
    return stock_config(family)(**values)


def tiny_model(family="llama", dtype=torch.float32, seed=0, **overrides):
    """Its biases and norms are random too, so that an edit which mishandles them shows."""
    kind, config = stock_class(family), tiny_config(family, **overrides)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = kind._from_config(config, dtype=dtype, attn_implementation=default_attention(config)).eval()
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def save_tiny(folder, family="llama", **options):
    tiny_model(family, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def apply(model, *edits, **options):
    return hs.apply(model, list(edits), **{"tokenizer": tiny_tokenizer(), "calibration": CALIBRATION} | options)


def tokens(rows=2, length=20, seed=0):
    drawn = torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return drawn.clamp_max(IMAGE_TOKEN - 1)


@torch.no_grad()
def logits(model, token_ids=None, **inputs):
    return model(tokens() if token_ids is None else token_ids, **inputs).logits


def cli(*arguments, status=0):
    """Run the command line in this process, and check its exit status."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def python_without_headshear(code, *arguments, **environment):
    """Run `code` in a new process that cannot import headshear, and return what it prints."""
    blocked = f"import sys; sys.modules['headshear'] = None\n{code}"
    result = subprocess.run(
        [sys.executable, "-c", blocked, *map(str, arguments)],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def _random_lattice(kind, shape, scales, sub_scales, generator):
    def signs(*size):
        return 2 * torch.randint(2, size, generator=generator) - 1

    points = kind.book.points()
    levels = points[torch.randint(len(points), (shape[0] * shape[1] // points.shape[1],), generator=generator)]
    if kind.signs:
        flips = signs(levels.numel() // 8, 8)
        flips[:, 0] *= flips.prod(1) if kind.signs == "even" else 1
        levels = levels.view(-1, 8) * flips
    shifts = (scales, (sub_scales * signs(*sub_scales.shape)).char()) if kind.shift else (None, None)
    return QuantizedMatrix(kind, kind.codes_of(levels.view(shape)), scales, shifts[0], sub_scales, shifts[1])


def random_rounded(kind, shape, seed=0, size=0.1):
    """A matrix of a block type in which every field is random. Its weights are about as large as `size`."""
    generator, (rows, columns) = torch.Generator().manual_seed(seed), shape
    low, high = kind.sub_scales or (1, 1)

    def floats(steps):
        values = (0.5 + torch.rand(rows, columns // kind.block, generator=generator)) * 2 * size / (steps * high)
        return values.bfloat16().half() if kind.plain_scales else values.half()

    def whole():
        values = torch.randint(low, high + 1, (rows, columns // kind.group), generator=generator, dtype=torch.int8)
        return values if kind.sub_scales else None

    codes = torch.randint(len(kind.levels), shape, generator=generator, dtype=torch.uint8)
    if isinstance(kind, LatticeType):
        return _random_lattice(kind, shape, floats(kind.levels[-1]), whole() | 1, generator)
    offsets, sub_offsets = (floats(2), whole()) if kind.has_offset else (None, None)
    return QuantizedMatrix(kind, codes, floats(kind.levels[-1]), offsets, whole(), sub_offsets)


def rewrite_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_tensors(folder, change):
    """`change` takes the checkpoint's tensors, and returns those to add or replace."""
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors", {"format": "pt"})


def save_output(folder, family="llama"):
    """A folder that headshear may replace."""
    hs.save(tiny_model(family), tiny_tokenizer(), folder)
    return Path(folder)
