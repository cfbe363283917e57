"""`with declare():`, in which calling any module on a node makes a node, as in nngraph."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from graphmod.graph.node import Node, apply, holds_node

_Module: Any = nn.Module
_lock = threading.Lock()
_blocks: list[Any] = []  # For each open block, in any thread, what `Module.__call__` was before the first.


def _reflected_shift(module: nn.Module, operands: Any) -> Node:
    return apply(module, operands) if holds_node(operands) else NotImplemented


@contextlib.contextmanager
def declare() -> Iterator[None]:
    """Within the block, `module(node)` and `[a, b] >> module` make a node for any module. Calls on tensors run as ever.

    `nn.Module` is patched only while a block is open.
    """
    with _lock:
        original = _blocks[0] if _blocks else nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return apply(module, *args, **kwargs) if holds_node((args, kwargs)) else original(module, *args, **kwargs)

        _Module.__call__, _Module.__rrshift__ = call, _reflected_shift
        _blocks.append(original)
    try:
        yield
    finally:
        with _lock:
            _blocks.pop()
            if not _blocks:
                _Module.__call__ = original
                del _Module.__rrshift__
