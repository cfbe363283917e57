"""`save_checkpoint`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphmod.distributed.sharded_tensor import whole_of
from graphmod.storage.checkpoints import folder, generators
from graphmod.storage.checkpoints.contents import VALUES, Contents, encode, find_path, plain, refusals, state_of
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Piece, written_piece
from graphmod.storage.limits import Refusal


def _own_part(contents: Contents, pieces: dict[str, Piece]) -> dict[str, Any]:
    """Add the tensors that this rank writes to `pieces`, and return everything else that it has."""
    rank, modules = contents.team.rank, {}
    for name, weights in contents.modules.items():
        if lazy := [key for key, value in weights.state.items() if nn.parameter.is_lazy(value)]:
            raise Refusal(f"{lazy[0]!r} has no values yet. Call the model once before.")
        keys = {key: f"{name}.{first}" for key, first in weights.first_keys().items() if weights.is_dense(key)}
        for key, stored in keys.items():
            if piece := written_piece(weights.state[key], rank):
                pieces[stored] = piece
        modules[name] = {"tensors": keys, "values": weights.others(rank)}
    common = {
        "optimizers": {name: each.split(pieces) for name, each in contents.optimizers().items()},
        "stateful": {name: whole_of(state_of(each)) for name, each in contents.stateful.items()},
        "values": {name: whole_of(each) for name, each in contents.values.items()},
    }
    for name, module in modules.items():  # What may fail on one rank alone comes after all that gathers.
        module["values"] = plain(module["values"], f"{name}'s state_dict")
    own = {"modules": modules, "random": generators.capture(contents.devices)}
    if rank:
        return own
    return own | {kind: {name: plain(each, name) for name, each in named.items()} for kind, named in common.items()}


def _merge(parts: list[dict[str, Any]]) -> dict[str, Any]:
    merged = dict(parts[0])
    for part in parts[1:]:
        for name, module in merged["modules"].items():
            module["values"] |= part["modules"][name]["values"]
    return merged | {"random": [part["random"] for part in parts]}


def _write(path: Path, data: Path, pieces: dict[str, Piece], parts: list[dict[str, Any]], team: Team) -> None:
    from graphmod.storage.checkpoints.pieces import write  # Importing PyTorch's part takes a second.

    def add_values() -> list[str]:
        folder.write_file(data / VALUES, encode(_merge(parts)))
        return sorted(each.name for each in data.iterdir() if each.suffix != ".distcp")

    def own_checksums() -> folder.Checksums:
        files = [*data.glob(f"__{team.rank}_*.distcp"), *(data / name for name in common if team.rank == 0)]
        return {file.name: folder.checksum(file) for file in files}

    team.each(lambda: folder.check_seen(data))
    write(data, pieces, team)
    common = team.first(add_values)
    files = {name: sums for part in team.report(team.each(own_checksums)) for name, sums in part.items()}
    team.first(lambda: folder.commit(path, data, files))


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **extras: Any
) -> None:
    """Write the weights, the optimizer's state and the random state to a folder that any other plan can load.

    `extras` are plain values such as `step=100`, and objects with a `state_dict`: a scheduler, a `GradScaler`,
    `model.loader`'s result, further modules and optimizers. Across ranks, all must call it; each writes its own share.
    Until it returns, and if it fails or is killed, the checkpoint that was at `path` stays whole.
    """
    target, contents = find_path(path, "save_checkpoint"), Contents("save_checkpoint", model, optimizer, extras)
    team, pieces = contents.team, dict[str, Piece]()

    def begin() -> Path:
        target.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(folder.locked(target, writing=True))
        return folder.begin(target)

    with refusals(f"cannot save a checkpoint at {os.fspath(path)!r}"), contextlib.ExitStack() as stack:
        if len(set(team.gather((optimizer is None, *sorted(extras))))) > 1:
            raise Refusal("the ranks passed different things to be saved.")
        parts = team.report(team.each(lambda: _own_part(contents, pieces)))
        data = team.first(begin)
        try:
            _write(target, data, pieces, parts, team)
        except BaseException:
            if team.rank == 0:
                folder.abandon(target, data)
            raise
