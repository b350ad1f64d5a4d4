"""Installing a plan in a live model, in a way that can be undone exactly."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from headshear.models.anatomy import MLP, Layer, Model, is_stock, layer_settings, layers_of
from headshear.models.changes.plans import Plan
from headshear.models.changes.settings import SETTINGS
from headshear.models.changes.sliding_class import become_sliding
from headshear.models.compat import set_attention_implementation
from headshear.models.describing.profiles import profile_of
from headshear.models.description import text_config
from headshear.models.rope import rebuild_rotaries, set_rope_parameters
from headshear.models.wiring import width_key
from headshear.runtime.attention import IMPLEMENTATION, needs_own_attention
from headshear.runtime.families import stock_class, stock_config, stock_type
from headshear.runtime.modeling_headshear import FORMAT_VERSION, config_class, model_class
from headshear.system import InputError, RunError, suggest
from headshear.system.devices import is_finite
from headshear.system.disk_cache.mapped import is_mapped, is_streamed, spill_weights, spilled


def snapshot(model: Model) -> Callable[[], None]:
    """A function that brings back today's modules, parameter objects, hooks, classes and config.

    It copies no tensor, so whatever changes a weight must replace it, never write into it.
    """
    modules = [
        (module, type(module), {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(module).items()})
        for module in model.modules()
    ]
    inner = text_config(model)
    # A wrapper's modules refer to its nested configs, which must stay the same objects.
    nested = {id(value): value for value in vars(model.config).values() if isinstance(value, PreTrainedConfig)}
    owners = [model.config, *([] if inner is model.config else [inner])]
    configs = [(config, type(config), copy.deepcopy(vars(config), dict(nested))) for config in owners]

    def restore() -> None:
        for owner, kind, attributes in [*modules, *configs]:
            owner.__class__ = kind
            vars(owner).clear()
            vars(owner).update(attributes)

    return restore


def require_resident(model: Model) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("Some of the model's weights are offloaded, and cannot be edited. Load it without offloading.")
    if getattr(model, "is_quantized", False) or hasattr(model, "peft_config"):
        raise InputError("The model is quantised or holds an adapter. Edit the plain model first, then add those.")


def _assign(layer: nn.Module, name: str, values: Tensor, device: torch.device) -> None:
    owner_name, _, attribute = name.rpartition(".")
    owner = layer.get_submodule(owner_name)
    old = getattr(owner, attribute)
    if old.shape != values.shape:
        raise InputError(f"The plan gives {name} the shape {list(values.shape)}. It must be {list(old.shape)}.")
    if not isinstance(old, nn.Parameter):
        setattr(owner, attribute, values.to(device))
        return
    like = next(parameter for parameter in layer.parameters() if not parameter.is_meta)
    # A streamed layer takes a spilled tensor as it is. Nothing writes into either.
    shares = is_streamed(layer) and is_mapped(values)
    new = values.detach().to(device, like.dtype, copy=not shares, memory_format=torch.contiguous_format)
    if not is_finite(new):
        raise RunError(f"The new {name} is not finite in {like.dtype}. Use a milder edit, or more calibration text.")
    setattr(owner, attribute, nn.Parameter(new, like.requires_grad))


def _replace_parameters(model: Model, tensors: dict[str, Tensor]) -> None:
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False) if tensors else ():
        names.setdefault(parameter, []).append(name)
    if unknown := tensors.keys() - {name for aliases in names.values() for name in aliases}:
        raise InputError(f"The plan replaces {min(unknown)!r}. Use a name from model.named_parameters().")
    for name, values in tensors.items():
        old = model.get_parameter(name)
        _assign(model, name, values, old.device)
        new = model.get_parameter(name)
        if is_streamed(model) and new.is_cpu:
            new.data = spilled(new.data)
        for owner, _, attribute in (alias.rpartition(".") for alias in names[old]):
            setattr(model.get_submodule(owner), attribute, new)


def _require_known(plan: Plan) -> None:
    """A plan may come from another package's edit."""
    if unknown := {key for changes in plan.settings.values() for key in changes} - SETTINGS.keys():
        raise InputError(f"The plan has the unknown setting {min(unknown)!r}. {suggest(min(unknown), SETTINGS)}")


def _merged(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    replaced = {name for key in changes for name in SETTINGS[key].replaces}
    return {name: value for name, value in old.items() if name not in replaced} | changes


def _record(model: Any, settings: list[dict[str, Any]]) -> None:
    """Write the settings into the config, and swap classes so that a plain save_pretrained is safe."""
    config, profile = model.config, profile_of(model)
    widths = {layer.description.mlp.width for layer in layers_of(model) if layer.has(MLP)}
    if len(widths) == 1 and any(MLP in layer for layer in settings) and (key := width_key(model)):
        setattr(text_config(model), key, widths.pop())
        settings = [{name: value for name, value in layer.items() if name != MLP} for layer in settings]
    if not any(settings) and is_stock(model):
        return
    if any(settings):
        kind, config.__class__ = model_class(stock_type(config)), config_class(stock_type(config))
        config.headshear = {"format": FORMAT_VERSION, "layers": settings, "description": profile.description.to_dict()}
    else:
        kind, config.__class__ = stock_class(stock_type(config)), stock_config(stock_type(config))
        del config.headshear
    # A config read from disk also holds these on the instance, where they would hide the class's.
    for name in ("model_type", "auto_map"):
        vars(config).pop(name, None)
    model.__class__ = kind
    if any(map(needs_own_attention, settings)):
        set_attention_implementation(text_config(model), IMPLEMENTATION)


def _install(model: Any, plan: Plan) -> None:
    if plan.sliding is not None:
        become_sliding(model, plan.sliding)
    settings = list(layer_settings(model))
    for index in sorted(plan.settings.keys() | plan.weights.keys()):
        layer = Layer(model, index).module
        # A skeleton may hold a few real values.
        device = max(layer.parameters(), key=lambda parameter: parameter.is_meta).device
        changes = plan.settings.get(index, {})
        with torch.device("meta"):
            for key in sorted(changes, key=list(SETTINGS).index):
                SETTINGS[key].install(Layer(model, index), changes[key])
        for name, values in plan.weights.get(index, {}).items():
            _assign(layer, name, values, device)
        lacking = any(tensor.is_meta for tensor in layer.state_dict().values())
        assert device.type == "meta" or not lacking, "the plan lacks a weight"
        layer.train(layer.training)
        if is_streamed(layer):
            spill_weights(layer)
        settings[index] = _merged(settings[index], changes)
    _replace_parameters(model, plan.parameters)
    if plan.rope_parameters is not None:
        set_rope_parameters(text_config(model), plan.rope_parameters)
        rebuild_rotaries(model)
    _record(model, settings)


def install(model: Model, plan: Plan) -> Callable[[], None]:
    """Install the plan whole or not at all, and return the function that undoes it."""
    _require_known(plan)
    undo = snapshot(model)
    try:
        _install(model, plan)
    except BaseException:
        undo()
        raise
    return undo


@contextmanager
def installed(model: Model, plan: Plan) -> Iterator[None]:
    undo = install(model, plan)
    try:
        yield
    finally:
        undo()
