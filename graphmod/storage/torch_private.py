"""The private names of PyTorch that only graph files and checkpoints need."""

import itertools
import re
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from graphmod import internals
from graphmod.storage.limits import Refusal

_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_RNN_WEIGHT = re.compile(r"(weight|bias)_(ih|hh|hr)_l\d+(_reverse)?")

# What `torch.distributed.checkpoint` pickles into its index.
CHECKPOINT_RECORDS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *itertools.product(
        ["torch.distributed.checkpoint.metadata"],
        (
            "ChunkStorageMetadata",
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "TensorProperties",
            "TensorStorageMetadata",
            "_MEM_FORMAT_ENCODING",
        ),
    ),
}

# The names on the left are the format's, and stay as they are when PyTorch's change.
CLASSES: dict[str, type] = {
    "torch.nn.NonDynamicallyQuantizableLinear": nn.modules.linear.NonDynamicallyQuantizableLinear,
    "torch.nn.utils.parametrizations.WeightNorm": parametrizations._WeightNorm,
    "torch.nn.utils.parametrizations.SpectralNorm": parametrizations._SpectralNorm,
    "torch.nn.utils.parametrizations.Orthogonal": parametrizations._Orthogonal,
    "torch.nn.utils.parametrizations.OrthogonalMap": parametrizations._OrthMaps,
}


def non_persistent_of(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def has_hook(module: nn.Module) -> bool:
    """Whether there is any hook but that of `weight_norm`, which `restore_parametrizations` puts back."""
    tables = [*internals.hooks_of(module), *[vars(module).get(table, {}) for table in _STATE_HOOKS]]
    hooks = [getattr(hook, "hook", hook) for table in tables for hook in table.values()]
    return any(getattr(hook, "__name__", "") != "_weight_norm_compat_hook" for hook in hooks)


def tensor_has_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def restore_parametrizations(module: nn.Module, chains: dict[str, Any]) -> None:
    """What `register_parametrization` does to a module's class. That function would also run each chain."""
    parametrize._inject_new_class(module)
    for name, chain in chains.items():
        parametrize._inject_property(module, name)
        if any(type(step) is parametrizations._WeightNorm for step in chain):
            scratch = nn.Module()
            scratch.register_parameter(name, nn.Parameter(torch.ones(1, 1, device="cpu")))
            module._load_state_dict_pre_hooks.update(
                parametrizations.weight_norm(scratch, name)._load_state_dict_pre_hooks
            )


def check_looked_up_names(module: nn.Module) -> None:
    """Two standard classes pass strings from their attributes to `getattr`."""
    if isinstance(module, nn.RNNBase):
        lists = itertools.chain([module._flat_weights_names], module._all_weights)
        if not all(type(name) is str and _RNN_WEIGHT.fullmatch(name) for names in lists for name in names):
            raise Refusal("an RNN lists weights that are not an RNN's.")
    if isinstance(module, nn.ParameterDict) and any(hasattr(type(module), key) for key in module._keys):
        raise Refusal("a ParameterDict lists keys that are not its entries.")


def prepare_rnn(rnn: nn.RNNBase) -> None:
    """Give an RNN the list of weights that its `__setstate__` expects."""
    vars(rnn)["_flat_weights"] = []
