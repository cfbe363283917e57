"""The safetensors format, a block at a time.

Its own library maps a whole file in order to read, and takes all tensors at once in order to write. Neither will do
for a model that is larger than the host's memory.
"""

import itertools
import json
import math
import operator
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from graphmod.errors import GraphError, describe
from graphmod.scratch import scratch
from graphmod.sharding.holdings import Share

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_BLOCK = 1 << 22
_MAX_HEADER = 100_000_000  # As in the library.
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_MALFORMED = (AttributeError, LookupError, RecursionError, RuntimeError, TypeError, ValueError)


def _blocks(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    if tensor.numel():
        rows = torch.atleast_1d(tensor)
        step = max(1, _BLOCK // rows[0].nbytes)
        for start in range(0, len(rows), step):
            yield start, rows[start : start + step]


def _plain(block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The block itself if its memory is laid out as in a file, or else room for a copy."""
    direct = block.is_cpu and block.dtype == dtype and block.is_contiguous() and not block.is_conj()
    return block if direct and not block.is_neg() else scratch(block.shape, dtype)


def _memory(block: torch.Tensor) -> Any:
    return block.as_strided([block.numel()], [1]).view(torch.uint8).numpy()


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor of a file."""

    path: Path
    stamp: tuple[int, int]
    offset: int
    like: torch.Tensor  # On the meta device.
    sample: int  # A checksum of its first bytes, by which ranks see that they have the same file.

    def read(self, into: torch.Tensor, share: Share) -> None:
        """Fill `into` with a share of it. No other byte is read."""
        with self.path.open("rb", buffering=0) as file:
            for offsets, part in share.blocks(into):
                self._read_at(file, offsets or [0], part, max(dict(share.cuts), default=0))
            if _stamp(file) != self.stamp:
                raise GraphError(f"{str(self.path)!r} changed while it was being read.")

    def _read_at(self, file: Any, offsets: Sequence[int], into: torch.Tensor, dim: int) -> None:
        """`into` has all of each dimension after `dim`."""
        strides = [each * self.like.element_size() for each in self.like.stride() or [1]]
        for row, target in _blocks(into):
            block = _plain(target, self.like.dtype)
            first = self.offset + row * strides[0] + sum(map(operator.mul, offsets, strides))
            runs = _memory(block).reshape(math.prod(block.shape[:dim]), -1)
            for index, run in zip(itertools.product(*map(range, block.shape[:dim])), runs, strict=True):
                file.seek(first + sum(map(operator.mul, index, strides)))
                while len(run) and (size := file.readinto(run)):
                    run = run[size:]
            if block is not target:
                target.copy_(block)

    def whole(self) -> torch.Tensor:
        self.read(tensor := scratch(self.like.shape, self.like.dtype), Share())
        return tensor


def _damage(path: Path, what: str) -> GraphError:
    return GraphError(f"{str(path)!r} {what}.\n  Download or save it again.")


def _read_file(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise _damage(path, "is missing")
    with path.open("rb", buffering=0) as file:
        stamp, start = _stamp(file), file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or not 2 <= length <= _MAX_HEADER:
            raise _damage(path, "is not a safetensors file, or its start is damaged")
        entries, end = {}, 0
        try:
            header = json.loads(b"{" + file.read(length - 1))
            header.pop("__metadata__", None)
            for key, record in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                like = torch.empty(record["shape"], dtype=_DTYPES[record["dtype"]], device="meta")
                if record["data_offsets"] != [end, end + like.nbytes]:
                    raise ValueError(f"the place of {key!r} does not fit its shape")
                offset, end = file.seek(8 + length + end), end + like.nbytes
                entries[key] = Entry(path, stamp, offset, like, zlib.crc32(file.read(min(like.nbytes, 256))))
        except _MALFORMED as error:
            raise _damage(path, f"has a damaged header ({type(error).__name__}: {str(error)[:100]})") from None
    if stamp[0] != 8 + length + end:
        raise _damage(path, f"is truncated or damaged: it has {stamp[0]} bytes, and should have {8 + length + end}")
    return entries


def read_index(path: Path) -> dict[str, Path]:
    """The file of each key."""
    try:
        names = json.loads(path.read_bytes())["weight_map"]
        return {key: path.with_name(name) for key, name in names.items()}
    except _MALFORMED as error:
        raise _damage(path, f"is damaged ({type(error).__name__}: {str(error)[:100]})") from None


def read_entries(path: Path) -> dict[str, Entry]:
    """The tensors of a file, or of the files that an index names."""
    if path.suffix != ".json":
        return _read_file(path)
    index, entries = read_index(path), dict[str, Entry]()
    for file in sorted(set(index.values())):
        found = _read_file(file)
        if odd := sorted(found.keys() ^ {key for key, each in index.items() if each == file}):
            raise _damage(file, f"and its index disagree on whether it has {odd[0]!r}")
        entries |= found
    return entries


def write_header(path: Path, likes: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Begin a file, and return the offset at which each tensor belongs."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    keys = sorted(likes, key=lambda key: -likes[key].element_size())  # So that each is aligned.
    bounds = list(itertools.accumulate((likes[key].nbytes for key in keys), initial=0))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, span in zip(keys, itertools.pairwise(bounds), strict=True):
        if likes[key].dtype not in names:
            raise GraphError(f"safetensors cannot hold {key!r}, which is {describe(likes[key])}. Use save_checkpoint.")
        header[key] = {"dtype": names[likes[key].dtype], "shape": likes[key].shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {key: 8 + len(text) + start for key, start in zip(keys, bounds, strict=False)}


def write_tensors(path: Path, offsets: Mapping[str, int], tensors: Mapping[str, torch.Tensor]) -> None:
    with path.open("r+b") as file:
        for key, tensor in tensors.items():
            file.seek(offsets[key])
            for _, block in _blocks(tensor.detach()):
                plain = _plain(block, block.dtype)
                file.write(_memory(plain if plain is block else plain.copy_(block)))
