"""Recognising the models of transformers and peft, and seeing a base model through its adapters."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from graphmod import internals


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_transformer(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_peft_model(module: nn.Module) -> bool:
    return _is_instance(module, "peft.peft_model", "PeftModel")


def is_tuner(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTuner")


def is_adapted(module: nn.Module) -> bool:
    """Whether it is a layer with adapters, such as LoRA's."""
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_copied(module: nn.Module) -> bool:
    """Whether it is a module of which peft trains a copy, or some rows."""
    return _is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def has_adapters(model: nn.Module) -> bool:
    return is_peft_model(model) or vars(model).get("_hf_peft_config_loaded", False)


def behind(module: nn.Module) -> Any:
    """The user's own model, given what `parallelize` or `from_module` made of it."""
    for inner in map(vars(module).get, ("module", "_model")):
        if isinstance(inner, nn.Module) and internals.children_of(inner) is internals.children_of(module):
            return behind(inner)
    return module


def base_of(module: Any) -> Any:
    """What peft wrapped, or else the module."""
    if is_peft_model(inner := behind(module)):
        return base_of(inner.get_base_model())
    if is_tuner(inner):
        return base_of(inner.model)
    if is_adapted(inner):
        return base_of(inner.get_base_layer())
    return base_of(inner.original_module) if is_copied(inner) else module


@contextlib.contextmanager
def without_adapters(module: nn.Module) -> Iterator[Any]:
    """Within the block, the base model has the children and the keys that it had before peft wrapped it."""

    def strip(parent: nn.Module) -> None:
        children = internals.children_of(parent)
        for name, child in children.items():
            if child is not None and (base := base_of(child)) is not child:
                stack.callback(children.__setitem__, name, child)
                children[name] = base
        for child in parent.children():
            strip(child)

    with contextlib.ExitStack() as stack:
        strip(base := base_of(module))
        yield behind(base)
