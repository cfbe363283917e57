"""The habits of `transformers` that the importer allows for. The library is never imported here."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from graphmod.importing.patching import patched, patched_calls
from graphmod.tables import LITERALS, leaves, map_leaves, outline, refill
from graphmod.tracing.calls import words

CAPTURING = "transformers.utils.output_capturing"
ASKING_FOR_GRADIENTS = "enable_input_require_grads.<locals>.make_inputs_require_grads"
# These leave out a mask where its values let them, or look at the tokens to give advice, unless they are being traced.
_SHORT_CUTS = words("masking_utils modeling_attn_mask_utils modeling_utils pytorch_utils integrations.sdpa_attention")
_PLAIN = (torch.Tensor, *LITERALS)
_QUESTIONS = ("is_tracing", "is_torchdynamo_compiling", "is_torchdynamo_exporting")


def is_hugging_face(module: nn.Module) -> bool:
    """Whether it is a whole model of `transformers`, as opposed to a part of one, or a wrapper that acts as one."""
    return isinstance(getattr(module, "base_model_prefix", None), str)


def _formals(kind: type[nn.Module]) -> list[str]:
    formals = inspect.signature(kind.forward).parameters.values()
    return ["**" if each.kind is each.VAR_KEYWORD else each.name for each in formals][1:]


def _fills_cache(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("config"), "use_cache", False)) and "use_cache" in _formals(type(module))


def without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords with `use_cache=False`, if a Hugging Face model would fill a cache that nobody has asked for."""
    if not is_hugging_face(module) or kwargs.get("use_cache") is not None:
        return kwargs
    names = _formals(type(module))
    takes = "use_cache" in names[len(args) :] if "use_cache" in names else "**" in names
    return kwargs | {"use_cache": False} if takes and any(map(_fills_cache, module.modules())) else kwargs


class CacheUsed(BaseException):
    """The model has use for a cache that a graph would not make."""


class _NoCache:
    def __getattr__(self, name: str) -> NoReturn:
        raise CacheUsed

    def __getitem__(self, key: Any = None) -> NoReturn:
        raise CacheUsed

    __len__ = __getitem__


class Caches:
    """Lets a model that has such models inside it run without their caches, as its graph does."""

    def __init__(self, root: nn.Module) -> None:
        self._inner = [module for module in root.modules() if module is not root and is_hugging_face(module)]
        self._results: dict[Any, Any] = {}

    def dropped(self, aside: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
        """Where a result would have its cache, it has something that raises if it is used."""

        def call(module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if module not in self._inner or (keywords := without_cache(module, args, kwargs)) is kwargs:
                return plain(module, *args, **kwargs)
            if any(type(leaf) is _NoCache for leaf in leaves((args, kwargs))):
                raise CacheUsed
            result = plain(module, *args, **keywords)
            if (key := (module, module.training, outline(result, type))) not in self._results:
                with aside(), torch.random.fork_rng([]):
                    full = plain(module, *args, **kwargs | {"use_cache": True})
                self._results[key] = map_leaves(lambda x: x if isinstance(x, _PLAIN) else _NoCache(), full)
            full, tensors = self._results[key], leaves(result, torch.Tensor)
            if len(leaves(full, torch.Tensor)) != len(tensors):
                raise CacheUsed
            return refill(full, tensors, torch.Tensor) if leaves(full, _NoCache) else result

        return patched_calls(self._inner, call)


def library_checks() -> list[Callable[..., None]]:
    check = getattr(sys.modules.get("transformers.utils.import_utils"), "torch_compilable_check", None)
    return [check] if check else []


def without_short_cuts() -> contextlib.AbstractContextManager[None]:
    """Have the library's shared helpers do what holds for any data, in this thread. Models are told nothing."""

    thread = threading.get_ident()

    def answering(plain: Callable[..., bool]) -> Callable[..., bool]:
        return lambda *args, **kwargs: threading.get_ident() == thread or plain(*args, **kwargs)

    homes = filter(None, [sys.modules.get(f"transformers.{name}") for name in _SHORT_CUTS])
    places = [(home, name) for home in homes for name in _QUESTIONS if name in vars(home)]
    return patched([(home, name, answering(vars(home)[name])) for home, name in places])
