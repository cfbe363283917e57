"""The nodes, hooks and engine of autograd."""

from collections.abc import Callable
from typing import Any

import torch


def saved_tensor_hooks() -> Any:
    """The innermost pair from `saved_tensors_hooks`, as `torch.utils.checkpoint` sets, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_custom_backward(node: Any) -> bool:
    """Whether an autograd node is that of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def result_count(node: Any) -> int:
    """How many results the forward of an autograd node had."""
    return len(node._input_metadata)


def autograd_clock() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def is_older(node: Any, clock: int) -> bool:
    return node._sequence_nr() < clock


def saved_tensor_names(node: Any) -> list[str]:
    """The attributes through which a built-in autograd node shows the tensors that it saved."""
    names = () if is_custom_backward(node) else dir(node)
    return [name.removeprefix("_raw") for name in names if name.startswith("_raw_saved_")]


def saved_by(node: Any, name: str) -> Any:
    """An argument that a built-in autograd node has saved."""
    return getattr(node, f"_saved_{name}")


def unpacked_tensor(node: Any, name: str) -> torch.Tensor | None:
    """A tensor that such a node has saved, unchecked; or None if it went through `saved_tensors_hooks`."""
    saved = getattr(node, f"_raw_saved_{name}")
    return saved.data if saved.unpack_hook is None else None


def result_like(node: Any) -> torch.Tensor:
    """An empty tensor like the first result of an autograd node's forward."""
    result = node._input_metadata[0]
    return torch.empty(result.shape, dtype=result.dtype, device="meta")


def running_node() -> Any:
    """The autograd node whose hook this is. A hook that held its node would keep it alive for ever."""
    return torch._C._current_autograd_node()


def in_function_forward() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # Attributes of a tensor.


def gradient_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    """The table that `register_hook` adds to."""
    tensor.register_hook(lambda grad: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def after_backward(callback: Callable[[], None]) -> None:
    """Call it once the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(node: Any) -> bool:
    """Whether the backward pass that is running adds to the `grad` of the leaf that has this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to say of what `torch.autograd.grad` is to return.
        return False


def backward_id() -> int:
    """It differs from one backward pass to the next."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running was asked to `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
