"""An optimizer's state by the names of its parameters, since their numbers depend on the plan and the rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphmod.distributed.traffic import Share
from graphmod.errors import describe
from graphmod.storage.checkpoints.weights import Entry, Piece, Weights
from graphmod.storage.limits import Refusal
from graphmod.tracing.specs import is_dense

_LOCAL = ("params", "param_names", "foreach", "fused", "capturable")  # These stay as the loading optimizer has them.


class OptimizerState:
    """`modules` are all those in the checkpoint, by name."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, modules: Mapping[str, Weights], rank: int) -> None:
        self.name, self.optimizer, self.rank = name, optimizer, rank
        self.kind = type(optimizer).__name__
        self.packed = optimizer.state_dict()
        known: dict[int, tuple[str, Entry]] = {}
        for title, weights in modules.items():
            for key, entry in weights.parameters.items():
                known.setdefault(id(entry.value), (f"{title}.{key}", entry))
        expected = {*known, *(id(weights.spare) for weights in modules.values())}
        self.groups: list[dict[int, tuple[str, Entry]]] = []  # What this rank holds, by the optimizer's numbers.
        for group, packed in zip(optimizer.param_groups, self.packed["param_groups"], strict=True):
            pairs = list(zip(packed["params"], group["params"], strict=True))
            if strays := [each for _, each in pairs if id(each) not in expected]:
                raise Refusal(
                    f"{name} has a parameter, {describe(strays[0])}, that is not the model's.\n"
                    "  Make the optimizer after parallelize, and pass any other module that it trains as a keyword."
                )
            found = {number: known[id(each)] for number, each in pairs if id(each) in known}
            self.groups.append({number: pair for number, pair in found.items() if pair[1].share(rank)})
        self.members = {number: pair for group in self.groups for number, pair in group.items()}

    def _unsliceable(self, parameter: str, field: str) -> Refusal:
        return Refusal(
            f"{parameter!r} is sliced over ranks, but {self.kind}'s {field!r} is not one number for each element.\n"
            "  Use an element-wise optimizer, or a plan that keeps the parameter whole."
        )

    def split(self, pieces: dict[str, Piece]) -> dict[str, Any]:
        """Add this rank's tensors to `pieces`, and return the rest."""
        values: dict[str, dict[str, Any]] = {}
        tensors: dict[str, dict[str, str]] = {}
        for number, (parameter, entry) in self.members.items():
            share = entry.share(self.rank)
            assert share
            for field, value in self.packed["state"].get(number, {}).items() if entry.is_written_by(self.rank) else ():
                if isinstance(value, torch.Tensor) and is_dense(value) and value.dim():
                    if share.dim is not None and value.shape != entry.value.shape:
                        raise self._unsliceable(parameter, field)
                    key = tensors.setdefault(parameter, {})[field] = f"{self.name}/{parameter}/{field}"
                    pieces[key] = Piece(value, value.shape if share.dim is None else entry.shape, share)
                elif isinstance(value, torch.Tensor) and value.dim() and share.dim is not None:
                    raise self._unsliceable(parameter, field)
                else:
                    values.setdefault(parameter, {})[field] = value
        settings = [{key: each[key] for key in each if key not in _LOCAL} for each in self.packed["param_groups"]]
        groups = {parameter: index for index, group in enumerate(self.groups) for parameter, _ in group.values()}
        return {"kind": self.kind, "settings": settings, "groups": groups, "values": values, "tensors": tensors}

    def _settings(self, index: int, saved: Mapping[str, Any]) -> dict[str, Any]:
        homes = {saved["groups"][parameter]: parameter for parameter, _ in self.groups[index].values()}
        if len({repr(saved["settings"][home]) for home in homes}) > 1:
            first, *_, last = homes.values()
            raise Refusal(f"it has other settings for {first!r} than for {last!r}, which {self.name} has in one group.")
        return saved["settings"][next(iter(homes), min(index, len(saved["settings"]) - 1))]

    def check(self, saved: Mapping[str, Any], trained: set[str]) -> None:
        """`trained` names the parameters that this optimizer has on any rank."""
        if saved["kind"] != self.kind:
            raise Refusal(f"its {self.name} is {saved['kind']}, and the one given is {self.kind}.")
        if odd := sorted(trained ^ saved["groups"].keys()):
            has, lacks = ("the one given", "it") if odd[0] in trained else ("it", "the one given")
            raise Refusal(f"its {self.name} differs: {has} trains {odd[0]!r}, and {lacks} does not.")

    def join(self, saved: Mapping[str, Any], stored: Mapping[str, Any], pieces: dict[str, Piece]) -> dict[str, Any]:
        """What `load_state_dict` is to get, once the tensors that this adds to `pieces` have been read."""
        state = {}
        for number, (parameter, entry) in self.members.items():
            share, fields = entry.share(self.rank), dict(saved["values"].get(parameter, {}))
            assert share
            for field, value in fields.items():
                if isinstance(value, torch.Tensor) and value.dim() and share.dim is not None:
                    raise self._unsliceable(parameter, field)
            for field, key in saved["tensors"].get(parameter, {}).items():
                if share.dim is not None and stored[key].size != entry.shape:
                    raise self._unsliceable(parameter, field)
                part = share if share.dim is not None else Share()
                pieces[key] = Piece.blank(stored[key].size, stored[key].properties.dtype, part)
                fields[field] = pieces[key].data
            if fields:
                state[number] = fields
        groups = [each | self._settings(index, saved) for index, each in enumerate(self.packed["param_groups"])]
        return {"state": state, "param_groups": groups}


def merge(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One record from those of all ranks, whose optimizers need not have the same groups."""
    merged: dict[str, Any] = {"kind": parts[0]["kind"], "groups": {}, "values": {}, "tensors": {}}
    settings = merged["settings"] = list(parts[0]["settings"])
    for rank, part in enumerate(parts):
        fresh = {name: index for name, index in part["groups"].items() if name not in merged["groups"]}
        start = len(settings) if rank else 0
        settings += part["settings"] if rank and fresh else []
        merged["groups"] |= {name: start + index for name, index in fresh.items()}
        merged["values"] |= part["values"]
        merged["tensors"] |= part["tensors"]
    return merged
