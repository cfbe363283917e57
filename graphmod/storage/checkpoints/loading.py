"""`load_checkpoint`."""

import contextlib
import copy
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphmod.errors import describe
from graphmod.storage.checkpoints import folder, generators
from graphmod.storage.checkpoints.contents import (
    LOSS,
    VALUES,
    Contents,
    decode,
    find_path,
    refusals,
    set_state,
    state_of,
)
from graphmod.storage.checkpoints.optimizers import OptimizerState
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Piece, Weights, room_for
from graphmod.storage.limits import Refusal

_MALFORMED = (AssertionError, AttributeError, EOFError, LookupError, TypeError, pickle.UnpicklingError)


def _check_files(data: Path, files: folder.Checksums, team: Team) -> None:
    """The ranks divide the reading."""
    folder.check_seen(data)
    if not {VALUES, ".metadata"} <= files.keys():
        raise Refusal(f"its {folder.MANIFEST} is damaged.")
    for name in sorted(files)[team.rank :: team.size]:
        folder.check_file(data / name, files[name])


def _module_state(
    name: str, weights: Weights, saved: Mapping[str, Any], stored: Mapping[str, Any], pieces: dict[str, Piece]
) -> dict[str, Any]:
    """What the module is to load, once the tensors that this adds to `pieces` have been read."""
    if odd := sorted(weights.state.keys() ^ (saved["tensors"] | saved["values"]).keys()):
        where = f"the given {name}, but not in it" if odd[0] in weights.state else f"it, but not in the given {name}"
        raise Refusal(f"it was saved from another graph: {odd[0]!r} is in {where}.")
    state, ties = dict(saved["values"]), weights.first_keys()
    sharers: dict[str, list[str]] = {}
    for key, source in saved["tensors"].items():
        value, shape = weights.state[key], stored[source].size
        if weights.is_dense(key) and value.shape != shape:
            raise Refusal(
                f"it was saved from another graph: {key!r} has the shape {list(shape)} in it, "
                f"and {list(value.shape)} in the given {name}."
            )
        if saved["tensors"].get(ties[key]) != source:
            raise Refusal(f"it was saved from another graph: in it, {key!r} is not tied to {ties[key]!r}.")
        sharers.setdefault(source, []).append(key)
    for source, keys in sharers.items():
        # What was one tensor may now be several, which are sliced differently. Then it is read whole.
        like = weights.state[keys[0]] if len({ties[key] for key in keys}) == 1 else None
        state |= dict.fromkeys(keys, room_for(like, source, stored[source], pieces))
    return state


def _read(
    data: Path, contents: Contents, optimizers: Mapping[str, OptimizerState]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that was saved beside tensors, and the state for each module and optimizer. Nothing is changed yet."""
    from graphmod.storage.checkpoints.pieces import Reader  # Importing PyTorch's part takes a second.

    reader, saved, pieces = Reader(data), decode((data / VALUES).read_bytes()), dict[str, Piece]()
    if LOSS not in saved["modules"]:  # It was saved with another loss, or none.
        contents.modules.pop(LOSS, None)
    kinds = {"modules": contents.modules, "optimizers": optimizers, "stateful": contents.stateful}
    for kind, given in kinds.items():
        if missing := sorted(given.keys() - saved[kind].keys()):
            names = ", ".join(name for each in (*kinds, "values") for name in saved[each])
            raise Refusal(f"it has no state for {missing[0]}. It holds: {names}.")
    states = {}
    for name, weights in contents.modules.items():
        states[name] = _module_state(name, weights, saved["modules"][name], reader.stored, pieces)
    for name, optimizer in optimizers.items():
        optimizer.check(saved["optimizers"][name])
        states[name] = optimizer.join(saved["optimizers"][name], reader.stored, pieces)
    reader.fill(pieces)
    return saved, states


def _put_back(value: Any, state: Any) -> None:
    with contextlib.suppress(Exception):  # The reason for the refusal is what the user needs to see.
        set_state(value, state)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **extras: Any
) -> dict[str, Any]:
    """Restore what `save_checkpoint` wrote, under any plan and number of processes, and return its plain values.

    `extras` are the objects to restore, under the names that they were saved with. What is not passed is left out.
    Across ranks, all must call it. A checkpoint that is damaged, foreign or of another graph is a `GraphError`, and
    then nothing has been changed.
    """
    source, contents = find_path(path, "load_checkpoint"), Contents("load_checkpoint", model, optimizer, extras)
    team = contents.team
    for name, value in contents.values.items():
        raise TypeError(
            f"load_checkpoint cannot restore {name}={describe(value)} in place, as it has no load_state_dict.\n"
            f"  Plain values are returned: load_checkpoint(...)[{name!r}]."
        )

    def begin() -> tuple[Path, folder.Checksums]:
        stack.enter_context(folder.locked(source, writing=False))
        return folder.read_manifest(source)

    def read() -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            return _read(data, contents, optimizers)
        except _MALFORMED as error:
            raise Refusal(f"it has a record that is not valid ({type(error).__name__}: {str(error)[:200]}).") from error

    def restore_stateful() -> None:
        for name, value in contents.stateful.items():
            undo.callback(_put_back, value, copy.deepcopy(state_of(value)))
            try:
                set_state(value, saved["stateful"][name])
            except Exception as error:
                raise Refusal(f"{name} does not take the state in it: {error}") from error

    with refusals(f"cannot load the checkpoint {os.fspath(path)!r}"), contextlib.ExitStack() as stack:
        if len(set(team.gather((optimizer is None, *sorted(extras))))) > 1:
            raise Refusal("the ranks passed different things to be restored.")
        data, files = team.first(begin)
        team.each(lambda: _check_files(data, files, team))
        optimizers = team.each(contents.optimizers)
        saved, states = team.each(read)
        with contextlib.ExitStack() as undo:  # These may still refuse. What follows has been checked.
            team.each(restore_stateful)
            undo.pop_all()
    for name, weights in contents.modules.items():
        weights.load(states.pop(name))
    for name, each in optimizers.items():
        each.optimizer.load_state_dict(states.pop(name))
    generators.restore(saved["random"][team.rank if len(saved["random"]) == team.size else 0], contents.devices)
    return saved["values"]
