"""The arguments of a tiny config of any type, with widths that GGUF's blocks of 32 divide."""

import copy

from headshear.runtime.families import stock_config

_SIZES = {
    416: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len context_length seq_length",
    128: "hidden_size n_embd d_model embedding_size",
    96: "intermediate_size ffn_dim n_inner dense_intermediate_size intermediate_size_mlp ffn_hidden_size "
    "prefix_dense_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_intermediate_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim",
    32: "head_dim kv_channels v_head_dim qk_nope_head_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim",
    16: "mamba_d_state ssm_state_size state_size qk_rope_head_dim mamba_chunk_size chunk_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads linear_num_value_heads "
    "mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts "
    "pad_token_id",
    0: "bos_token_id eos_token_id num_nextn_predict_layers mtp_num_hidden_layers",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_MIXED = ["sliding_attention", "full_attention"] * 2
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_GEMMA4 = {"layer_types": _MIXED, "global_head_dim": 64, "num_kv_shared_layers": 2}
_MAMBA = {"layer_types": ["mamba", "attention"] * 2}
_SIGMOID = {"scoring_func": "sigmoid"}
_UNGROUPED = {"num_key_value_heads": 4}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
# What every published config has and a default one lacks, and sizes that llama.cpp takes for granted.
SPECIAL = {
    **dict.fromkeys(("deepseek_v3", "exaone_moe", "sarvam_mla", "solar_open"), _SIGMOID),
    "olmoe": _UNGROUPED,
    "phi": _UNGROUPED | {"intermediate_size": 512},
    **{name: {"intermediate_size": None} for name in ("mamba", "falcon_mamba")},
    "bamba": {"attn_layer_indices": [1, 3], "attn_rotary_emb": 16},
    "cohere2": {"rotary_pct": 1.0},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": _SIGMOID | _UNGROUPED,
    "ernie4_5_moe": {"moe_num_shared_experts": 1, "intermediate_size": 128},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "falcon": {"num_kv_heads": 1, "ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256, "head_dim": 32},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": {"layer_types": _MIXED, "global_head_dim": 64},
    "glm4_moe_lite": _SIGMOID | {"first_k_dense_replace": 1},
    "gpt_bigcode": {"n_inner": 512},
    "gpt_neox": {"intermediate_size": 512},
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_moe": {"moe_intermediate_size": [96] * 4, "moe_topk": [2] * 4, "num_shared_expert": [1] * 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVING | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVING,
    "mamba2": {"num_heads": 4, "head_dim": 64},
    "mellum": {"layer_types": _MIXED},
    "minimax_m2": _SIGMOID | {"rotary_dim": 32},
    "nemotron_h": {"hybrid_override_pattern": "M*M-"},
    "qwen3_moe": {"norm_topk_prob": True},
    "zaya": {"num_experts_per_tok": 1},
}
# transformers saves these under newer names than the published configs have, which the converter does not know.
AS_PUBLISHED = {
    "gpt_neox": {"rotary_pct": 0.25},
    "granitemoehybrid": _MAMBA,
    "nemotron_h": {"hybrid_override_pattern": "M*M-", "layers_block_type": None, "num_hidden_layers": 4},
}


def _shrunk(config, name):
    """Sizes that the config has, at their tiny values. What follows from them is left to follow."""
    own = {*config.to_dict(), *config.attribute_map}
    values = {key: size for key, size in SIZES.items() if key in own and config.attribute_map.get(key) not in SIZES}
    values = {key: size for key, size in values.items() if not isinstance(getattr(type(config), key, None), property)}
    values |= (
        {"sliding_window": 8} if getattr(config, "sliding_window", None) and hasattr(config, "layer_types") else {}
    )
    values |= _LATENT if "kv_lora_rank" in own else {}
    values |= (
        {"head_dim": 32} if name.startswith(("glm4_moe", "hunyuan", "ministral")) and "kv_lora_rank" not in own else {}
    )
    # The Gemmas' converter cuts the embedding to the tokenizer, and Qwen's tokenizer adds tokens.
    values |= {"vocab_size": 400, "vocab_size_per_layer_input": 400} if name.startswith("gemma") else {}
    values |= SPECIAL.get(config.model_type, {})
    return {key: value for key, value in values.items() if value is not None or key == "sliding_window"}


def tiny_values(name):
    config = stock_config(name)()
    if (text := config.get_text_config()) is config:
        return copy.deepcopy(_shrunk(config, name))
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
    tower |= {"num_heads": 2, "out_hidden_size": 128, "vision_output_dim": 32}
    found = {"text_config": copy.deepcopy(_shrunk(text, name)) | {"model_type": text.model_type}}
    for key in (key for key in config.sub_configs if key != "text_config" and getattr(config, key) is not None):
        own = getattr(config, key).to_dict()
        found[key] = {size: value for size, value in tower.items() if size in own} | {"model_type": own["model_type"]}
    return found
