"""The tables, hooks and machinery inside an `nn.Module`."""

import collections
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules import module as _module
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS: list[dict[Any, Any]] = [getattr(_module, "_global" + table) for table in HOOK_TABLES]
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
MODULE_CALL = "_call_impl"
CALL_OVERRIDE = "_compiled_call_impl"  # In a module's `__dict__`, it is called in place of that.
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
# The names in a module's `__dict__` that are PyTorch's machinery, and not the module's settings.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | RNN_CACHES | {CALL_OVERRIDE}
# Of those, the tables that hold neither tensors nor children.
MACHINERY = tuple(
    name
    for name, value in vars(nn.Module()).items()
    if isinstance(value, dict | set) and name not in (PARAMETERS, BUFFERS, CHILDREN)
)

BatchNorm: type[nn.Module] = nn.modules.batchnorm._BatchNorm
Convolution: type[nn.Module] = nn.modules.conv._ConvNd


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, by name. An entry may be None."""
    return module._parameters, module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a module as often as it occurs."""
    return module._modules


def hooks_of(module: nn.Module) -> list[dict[Any, Any]]:
    return [vars(module).get(table, {}) for table in HOOK_TABLES]


def has_pre_hook(module: nn.Module) -> bool:
    return len(module._forward_pre_hooks) > 0


def has_backward_hook(module: nn.Module) -> bool:
    return any(hooks_of(module)[2:]) or any(GLOBAL_HOOKS[2:])


def has_compiled_call(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def drop_compiled_call(module: nn.Module) -> None:
    """A shallow copy must not keep the compiled call of its original."""
    vars(module).pop(CALL_OVERRIDE, None)


def apply_to_own_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, without the children."""
    module._apply(function, recurse=False)
    for table in tensor_tables(module):  # Code that torch 2.11 has compiled looks at a table again only if it changes.
        if isinstance(table, dict):  # That of a TorchScript module is not.
            table[""] = None
            del table[""]


def forget_rnn_weights(rnn: Any) -> None:
    """Make an RNN list its weights anew at its next call."""
    dead: Any = type(None)  # Called, it gives None, as a dead weak reference does.
    rnn._flat_weights = [rnn._parameters.get(name) for name in rnn._flat_weights_names]
    rnn._flat_weight_refs = [dead] * len(rnn._flat_weights)


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def initialise_lazy(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    module._infer_parameters(module, args, kwargs)


def initialiser_of(module: nn.Module) -> Callable[[], Any] | None:
    """The method that gives a module its initial values. Attention and `nn.Transformer` keep theirs private."""
    found = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return next((method for method in found if callable(method) and not isinstance(method, nn.Module)), None)


def is_lazy(module: nn.Module) -> bool:
    """Whether a lazy module has yet to see its first input."""
    return "_initialize_hook" in vars(module)


def replace_lazy_hook(copy: nn.Module, hook: Callable[..., None]) -> None:
    copy._forward_pre_hooks = copy._forward_pre_hooks.copy()
    copy._forward_pre_hooks[vars(copy)["_initialize_hook"].id] = hook


def parametrization_cache() -> dict[Any, Any]:
    return parametrize._cache


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


class KeepsTies(nn.Module):
    """`.to()` makes a new tensor for each place that holds a buffer. Here, one that is tied stays one tensor."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            if id(tensor) not in done:
                done[id(tensor)] = (tensor, fn(tensor))
            return done[id(tensor)][1]

        places = collections.Counter(id(each) for module in self.modules() for each in module._buffers.values())
        buffers = {key for key, number in places.items() if number > 1}
        return super()._apply(once, recurse)


class Facade(nn.Module):
    """Has the children, tensors and `state_dict` keys of the module that it stands in front of."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        share_members(self, module)
        vars(self)["module"] = module

    def train(self, mode: bool = True) -> Self:
        self.training = self.module.train(mode).training
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.module._apply(fn, recurse)
        return self


EXTRA_STATE = _module._EXTRA_STATE_KEY_SUFFIX


def derived_attributes(module: nn.Module) -> list[str]:
    """Those that a hook of the old `weight_norm` computes anew before each call."""
    return [hook.name for hook in module._forward_pre_hooks.values() if type(hook) is WeightNorm]


def transient_buffers_of(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def share_members(front: nn.Module, module: nn.Module) -> None:
    """Give `front` the very tables in which `module` keeps its children and tensors, and its present mode."""
    shared = (PARAMETERS, BUFFERS, CHILDREN, "_non_persistent_buffers_set", "training")
    vars(front).update({name: vars(module)[name] for name in shared})


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages the module. Its hooks gather weights into lasting state, which no trial could put back."""
    return hasattr(type(module), "_get_fsdp_state")
