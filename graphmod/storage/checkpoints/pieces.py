"""Writing and reading slices of tensors with `torch.distributed.checkpoint`.

The planners name each slice by its offset. A `DTensor` could not: it cuts 7 rows into 3, 3 and 1, not 3, 2 and 2.
"""

import contextlib
import math
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from graphmod.devices import CPU
from graphmod.storage import torch_private
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Piece
from graphmod.storage.limits import Refusal

_BLOCK = 1 << 24  # A reader loads every block that it needs a part of, so a large tensor is stored as several.


def _blocks(piece: Piece) -> Iterator[tuple[torch.Size, torch.Tensor]]:
    data = piece.data.detach()
    if not data.numel() or not data.dim():
        if data.shape == piece.shape:
            yield torch.Size([0] * data.dim()), data
        return
    for offsets, block in piece.share.blocks(data):
        step = max(1, _BLOCK // (math.prod(block.shape[1:]) * block.element_size()))
        for start in range(0, len(block), step):
            yield torch.Size((offsets[0] + start, *offsets[1:])), block[start : start + step]


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces
        self._blocks = {(key, offsets): block for key, piece in pieces.items() for offsets, block in _blocks(piece)}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for (key, offsets), block in self._blocks.items():
            chunk, properties = ChunkStorageMetadata(offsets, block.shape), TensorProperties(block.dtype)
            written = TensorWriteData(chunk, properties, self._pieces[key].shape)
            items.append(dcp.WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=written))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        assert write_item.index.offset is not None
        block = self._blocks[write_item.index.fqn, write_item.index.offset]
        return block.to(CPU, memory_format=torch.contiguous_format, copy=True)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Mapping[str, Piece], stored: Mapping[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces, self._stored = pieces, stored
        self._blocks = {key: dict(piece.share.blocks(piece.data)) for key, piece in pieces.items()}

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for key, piece in self._pieces.items():
            wanted = [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks[key].items()]
            found = create_read_items_for_chunk_list(key, self._stored[key], wanted)
            if sum(math.prod(item.lengths) for item in found) != piece.data.numel():
                raise Refusal(f"it is damaged: part of {key!r} is missing.")
            items += found
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self._blocks[index.fqn][index.offset]


class _IndexReader(pickle.Unpickler):
    """PyTorch pickles the index. This builds its records, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.startswith("pathlib") and name.endswith("Path"):  # Where it was written, which nothing reads.
            return lambda *parts: None
        if (module, name) not in torch_private.CHECKPOINT_RECORDS:
            raise Refusal(f"its index names {module}.{name}, which no checkpoint does.")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    def __init__(self, data: Path) -> None:
        super().__init__(data)
        with (data / ".metadata").open("rb") as file:
            self._index: dcp.Metadata = _IndexReader(file).load()
        self.stored: dict[str, Any] = self._index.state_dict_metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Each rank reads by itself."""
        with _plain_errors():
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(pieces, self.stored), no_dist=True)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """A full disk is to be an `OSError`. PyTorch wraps it in something that is not even an `Exception`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as wrapped:
            raise next(iter(wrapped.failures.values()))[0] from None


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:  # After a write has failed, closing the archive raises "unexpected pos".
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write(data: Path, pieces: Mapping[str, Piece], team: Team) -> None:
    group = team.world and team.world.group(team.world.ranks, "control")
    writer = _Writer(data, per_thread_copy_ahead=0)
    with _plain_errors():
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces), process_group=group, no_dist=not group)
