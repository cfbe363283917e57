"""The code that would have given a model its initial values, had it not been built on the meta device."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize

from graphmod import internals
from graphmod.pretrained import models

_SMALL = 1 << 16


@dataclass(frozen=True, eq=False)
class Initialiser:
    """`run` sets tensors within `module`."""

    module: nn.Module
    run: Callable[[], Any]
    narrow: bool = False  # It is called for every module up to the whole model, and touches few of their tensors.
    base: Sequence[nn.Parameter] = ()  # An adapter's may read these weights, and rewrite them.


def mark_initialised(tensor: Any) -> None:
    """transformers then leaves it alone."""
    tensor._is_hf_initialized = True


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


@contextlib.contextmanager
def _untied(module: nn.Module) -> Iterator[None]:
    """transformers ties weights after initialising them, so the values of a second holder are lost."""
    seen: set[int] = set()
    with contextlib.ExitStack() as stack:
        for table in map(internals.parameters_of, module.modules()):
            for name, weight in table.items():
                if weight is not None and id(weight) in seen:
                    stack.callback(table.__setitem__, name, weight)
                    with internals.no_dispatch_modes(), internals.no_function_modes():
                        table[name] = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
                    mark_initialised(table[name])
                seen.add(id(weight))
        yield


def _init_weights(model: Any, module: nn.Module) -> None:
    from transformers.initialization import guard_torch_init_functions

    with models.without_adapters(module) as bare, guard_torch_init_functions(), _untied(bare):
        model._init_weights(bare)


def _reset_parametrized(module: Any, run: Callable[[], Any]) -> None:
    """`run` writes to computed weights. Assigning those sets what they are computed from."""
    with parametrize.cached():
        run()
        weights = {name: getattr(module, name) for name in module.parametrizations}
    for name, weight in weights.items():
        if all(hasattr(each, "right_inverse") for each in module.parametrizations[name]):
            setattr(module, name, weight)


def _of_base(root: nn.Module) -> Iterator[Initialiser]:
    initialised: set[nn.Module] = set()
    for module in _children_first(root, set()):
        if run := internals.initialiser_of(model := models.behind(module)):
            if parametrize.is_parametrized(module):
                run = functools.partial(_reset_parametrized, module, run)
            yield Initialiser(module, run)
        if models.is_transformer(model):
            for each in _children_first(module, initialised):
                yield Initialiser(each, functools.partial(_init_weights, model, each), narrow=True)


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _copy(source: nn.Module, target: nn.Module) -> None:
    values = _tensors(source)
    for name, tensor in _tensors(target).items():
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])


def _adapt_again(tuner: Any, path: str, layer: Any, adapters: list[str]) -> None:
    """Let peft wrap the base layer anew, now that it has values."""
    parent, name = nn.Module(), path.rpartition(".")[2]
    parent.add_module(name, layer.get_base_layer())
    for adapter in adapters:
        target = getattr(parent, name)
        tuner._create_and_replace(tuner.peft_config[adapter], adapter, target, name, parent, current_key=path)
    _copy(getattr(parent, name), layer)


def _of_layer(model: Any, path: str, layer: Any) -> Iterator[Initialiser]:
    tables = [getattr(layer, name, ()) for name in layer.adapter_layer_names]
    adapters = [name for name in model.peft_config if any(name in table for table in tables)]
    configs = [model.peft_config[name] for name in adapters]
    ways = [config.init_lora_weights if config.peft_type == "LORA" else None for config in configs]
    if getattr(layer, "lora_variant", None) == {} and all(way in (True, "gaussian") for way in ways):
        for name, way in zip(adapters, ways, strict=True):
            yield Initialiser(layer, functools.partial(layer.reset_lora_parameters, name, way))
    elif models.is_tuner(model):
        run = functools.partial(_adapt_again, model, path, layer, adapters)
        yield Initialiser(layer, run, base=list(layer.get_base_layer().parameters()))


def _of_adapters(module: Any, model: Any = None, path: str = "") -> Iterator[Initialiser]:
    own = models.behind(module)
    if models.is_peft_model(own):
        for name, encoder in getattr(own, "prompt_encoder", {}).items():
            config = own.peft_config[name]
            if getattr(config, "prompt_tuning_init", "RANDOM") == "RANDOM" and not getattr(config, "init_weights", ""):
                yield from _of_base(encoder)
    elif models.is_tuner(own):
        yield from _of_adapters(own.model, own)
        return
    elif models.is_copied(own):
        for twin in internals.children_of(own).get("modules_to_save", {}).values():
            original = own.original_module
            yield Initialiser(own, functools.partial(_copy, original, twin), base=list(original.parameters()))
        return
    elif models.is_adapted(own) and model is not None:
        yield from _of_layer(model, path, own)
    elif model is None and "peft_config" in vars(own):
        model, path = own, ""
    for name, child in module.named_children():
        yield from _of_adapters(child, model, f"{path}.{name}" if path else name)


def initialisers(root: nn.Module) -> list[Initialiser]:
    """In the order of building: each module's after its children's, and adapters last."""
    with models.without_adapters(root):
        base = list(_of_base(models.base_of(root)))
    return base + list(_of_adapters(root))


def constructed(root: nn.Module, wanted: Collection[int]) -> dict[int, torch.Tensor]:
    """By their ids, small tensors of Hugging Face models that only a constructor sets, such as CLIP's `logit_scale`."""

    def drop_large(module: nn.Module, name: str, weight: Any) -> Any:
        large = weight is not None and not weight.is_meta and weight.numel() > _SMALL
        return nn.Parameter(weight.to("meta"), weight.requires_grad) if large else None

    found: dict[int, torch.Tensor] = {}
    with models.without_adapters(root) as base:
        for model in filter(models.is_transformer, map(models.behind, _children_first(base, set()))):
            own = {name: each for name, each in _tensors(model).items() if id(each) in wanted and id(each) not in found}
            if own:
                with register_module_parameter_registration_hook(drop_large):
                    twin = _tensors(type(model)(copy.deepcopy(model.config)))
                for name in own.keys() & twin.keys():
                    if not twin[name].is_meta and twin[name].shape == own[name].shape:
                        found[id(own[name])] = twin[name].detach()
    return found
