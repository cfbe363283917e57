"""What users may declare about a module, where analysis cannot find it out."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.ir.standard import is_intercepted
from graphmod.tracing.signatures import Signature, parse

ROWWISE, PER_SHARD = "_graphmod_rowwise", "_graphmod_per_shard_statistics"
DIMENSIONS = "_graphmod_dimensions"
_EXPERTS = "... d^, ... k^, ... k^ -> ... d^"
_EXPERTS_HOMES = ("transformers.", "torch.nn.modules.activation")
Target = TypeVar("Target", bound=Callable[..., Any])
Module = TypeVar("Module", bound=nn.Module)


class _Following(threading.local):
    """What follows this thread's calls one by one: an analysis, a shard, or its guard."""

    mode: Any = None
    importer: Any = None  # What `from_module` does with a call that has dimension labels.


following = _Following()


def is_experts(module: Any) -> bool:
    """Whether it is Hugging Face's layer of experts, which sends each token to those that a router has chosen."""
    return isinstance(module, nn.Module) and "is_transposed" in vars(module) and hasattr(type(module), "_apply_gate")


def is_known_experts(module: Any) -> bool:
    """Whether it is such a layer, and none but Hugging Face's own code runs in it."""
    return is_experts(module) and all(
        type(inner).__module__.startswith(_EXPERTS_HOMES) and not is_intercepted(inner) and type(inner) is not nn.RReLU
        for inner in module.modules()
    )


def is_rowwise(module: nn.Module) -> bool:
    return bool(vars(module).get(ROWWISE)) or (is_experts(module) and not is_known_experts(module))


def call_declared(function: Callable[..., Any], local: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that counts as one row-wise operation, whatever it does inside."""
    if torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)
    if following.importer and signature_of(function):
        return following.importer(function, args, kwargs)
    return function(*args, **kwargs) if following.mode is None else following.mode.unit(function, local, args, kwargs)


def rowwise(target: Target) -> Target:
    """Declare that each row of a module's or function's result depends on that row of its input alone.

    This is for code that graphmod cannot see through, such as a custom `autograd.Function`, NumPy or a C++ kernel,
    and covers its backward too. It holds wherever the module is called, also inside another. graphmod takes your
    word and splits it: check with `verify`. Returns the module itself, or a wrapped function.
    """
    if isinstance(target, nn.Module):
        setattr(target, ROWWISE, True)
        vars(target).pop(DIMENSIONS, None)
        return target
    if not callable(target):
        raise GraphError(f"rowwise takes a module or a function, not {type(target).__name__}.")
    wrapped: Any = functools.update_wrapper(functools.partial(call_declared, target, False), target)
    return wrapped


def dimensions(target: Target, labels: str) -> Target:
    """Declare along which dimensions a module or function may be split, as in `"... k+, weight: n k+ -> ... n"`.

    Each tensor argument has a label for each of its dimensions, and so has each result after the `->`. `...` stands for
    any number of them, and `name:` for a module's parameter. graphmod may cut every tensor that has a label in the same
    way, call the target on the pieces, and join the results. For a label with a `+`, which all
    tensors and parameters must have, it adds them up. A label with a
    `^`, or that a result lacks, stays whole. `rowwise` says this of the batch's dimension alone.

    graphmod takes your word, for backward too: check with `verify`. Returns the module itself, or a wrapped function.
    """
    if not callable(target) or not isinstance(labels, str):
        given = f"{type(target).__name__} and {type(labels).__name__}"
        raise GraphError(f"dimensions takes a module or a function, and then a line of labels, not {given}.")
    own = dict(target.named_parameters(remove_duplicate=False)) if isinstance(target, nn.Module) else {}
    for name, term in (signature := parse(labels)).weights:
        if name not in own:
            raise GraphError(f"the labels {labels!r} name {name!r}, which is no parameter of {type(target).__name__}.")
        try:
            signature.spell([term], [own[name].shape])
        except ValueError as error:
            raise GraphError(f"the labels {labels!r} do not fit {name!r}: {error}.") from None
    labelled = {id(own[name]) for name, _ in signature.weights}
    if missing := [name for name, weight in own.items() if labelled and id(weight) not in labelled]:
        raise GraphError(f"the labels {labels!r} name some parameters, and must then have {missing[0]!r} too.")
    if not isinstance(target, nn.Module):
        return rowwise(functools.update_wrapper(functools.partial(call_labelled, labels, target), target))  # type: ignore[return-value]
    setattr(rowwise(target), DIMENSIONS, labels)
    return target


def call_labelled(labels: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def signature_of(function: Any) -> Signature | None:
    """The labels of what `call_declared` was given, if it has any."""
    if isinstance(function, functools.partial) and function.func is call_labelled:
        return parse(function.args[0])
    if not isinstance(module := getattr(function, "__self__", None), nn.Module):
        return None
    labels = vars(module).get(DIMENSIONS, _EXPERTS if is_experts(module) else None)
    return parse(labels) if labels else None


def are_in_order(function: Callable[..., Any], keywords: Sequence[str]) -> bool:
    """Whether these keywords of a call come as the function's parameters do, and so as its labels do."""
    if len(keywords) < 2:
        return True
    try:
        return [name for name in inspect.signature(function).parameters if name in keywords] == list(keywords)
    except ValueError:
        return False


def signature_of_target(target: Any) -> Signature | None:
    """The labels of a module, or of what `dimensions` has returned for a function."""
    if isinstance(target, functools.partial) and target.func is call_declared and len(target.args) == 2:
        return None if target.keywords else signature_of(target.args[0])
    return signature_of(target.forward) if isinstance(target, nn.Module) else None


def per_shard_statistics(module: Module) -> Module:
    """Let every BatchNorm in a module normalise each shard by that shard's own statistics, as DDP does.

    Shards then need not meet there, and results depend on the devices. Running statistics follow the first shard.
    Returns the module.
    """
    norms = [inner for inner in module.modules() if isinstance(inner, internals.BatchNorm)]
    if not norms:
        raise GraphError(f"per_shard_statistics found no BatchNorm in {type(module).__name__}.")
    for norm in norms:
        setattr(norm, PER_SHARD, True)
    return module
