"""The only code that reads a config or walks modules: anatomy, descriptions, plans and installing them."""

from headshear.models.anatomy import (
    MLP,
    PARTS,
    Layer,
    Model,
    Tokenizer,
    attention_layers,
    is_stock,
    layer_settings,
    layers_of,
    require_supported,
)
from headshear.models.changes.installing import install, installed, snapshot
from headshear.models.changes.plans import Plan
from headshear.models.changes.skeletons import outlined, skeleton
from headshear.models.costs import Sizes, kv_bytes_per_token, kv_cache_bytes, part_sizes, tensor_bytes
from headshear.models.description import dimensions, family_name, text_config
from headshear.models.experts import Experts, all_experts, as_shape, experts_in
from headshear.models.identity import model_digest
from headshear.models.wiring import norm_offset, wiring_of
