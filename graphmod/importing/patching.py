"""Replacing attributes for a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

_MISSING = object()
_replaced: dict[int, Any] = {}  # By the id of each patch that is in place.


@contextlib.contextmanager
def patched(patches: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give each owner an attribute."""
    with contextlib.ExitStack() as undo:
        for owner, name, patch in patches:
            plain = vars(owner).get(name, _MISSING)
            setattr(owner, name, patch)
            if plain is _MISSING:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, plain)
                undo.enter_context(replacing(patch, plain))
        yield


@contextlib.contextmanager
def replacing(patch: Any, plain: Any) -> Iterator[None]:
    """Let `unpatched` know of a patch."""
    _replaced[id(patch)] = plain
    try:
        yield
    finally:
        _replaced.pop(id(patch), None)


def patched_calls(modules: Iterable[nn.Module], call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile a call of a module of these classes is `call(module, plain, args, kwargs)`."""

    def patch(plain: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, /, *args, **kwargs: call(module, plain, args, kwargs)

    kinds = {base for module in modules for base in type(module).__mro__ if "__call__" in vars(base)}
    return patched([(kind, "__call__", patch(vars(kind)["__call__"])) for kind in kinds])


def unpatched(value: Any) -> Any:
    """What a patch stands in place of. Any other value is itself."""
    return unpatched(_replaced[id(value)]) if id(value) in _replaced else value
