"""The largest results of operations whose shapes depend on data, which the meta device cannot run."""

from typing import Any

import torch

from graphmod import internals
from graphmod.tracing.kernels import META

_ROWS = "graphmod_rows"


def _indices(mask: torch.Tensor) -> torch.Tensor:
    """One more than the mask can select, so that their number is not mistaken for the batch's."""
    return torch.empty(mask.numel() + 1, mask.dim(), dtype=torch.int64, device=META)


def batch_sizes(steps: int, rows: int) -> torch.Tensor:
    """A real tensor, since `PackedSequence` insists on one on the CPU."""
    with internals.no_function_modes(), internals.no_dispatch_modes():
        sizes = torch.full((steps,), rows, device="cpu")
    vars(sizes)[_ROWS] = rows
    return sizes


def packed_rows(tensor: Any) -> int | None:
    """Each entry of what `batch_sizes` has made. An RNN takes the size of its state from one."""
    return getattr(tensor, _ROWS, None)


def _is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype is torch.bool and index.dim() > 0


def largest_result(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for any other operation. Packed sequences are all of full length."""
    if name == "getitem" and any(map(_is_mask, parts := args[1] if isinstance(args[1], tuple) else args[1:])):
        return args[0][
            tuple(each for part in parts for each in (_indices(part).unbind(1) if _is_mask(part) else [part]))
        ]
    if name == "masked_select" and len(args) == 2:
        return args[0].flatten()[_indices(args[0])[:, 0]]
    if name in ("nonzero", "argwhere") or (name == "where" and len(args) == 1 and not kwargs):
        return _indices(args[0]).unbind(1) if name == "where" or kwargs.get("as_tuple") else _indices(args[0])
    if name == internals.PACK:
        padded = args[0].transpose(0, 1) if args[2] else args[0]
        return padded.flatten(0, 1).clone(), batch_sizes(*padded.shape[:2])
    if name == internals.PAD:
        padded = args[0].unflatten(0, (len(args[1]), -1)).clone()
        return padded.transpose(0, 1) if args[2] else padded, torch.empty(
            padded.shape[1], dtype=torch.int64, device=META
        )
    return None
