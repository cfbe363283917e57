"""An optimizer's state by the names of its parameters."""

from collections.abc import Mapping
from typing import Any

import torch

from graphmod.distributed.sharded_tensor import whole_of
from graphmod.errors import describe
from graphmod.storage.checkpoints.weights import Piece, Weights, room_for, written_piece
from graphmod.storage.limits import Refusal
from graphmod.tracing.specs import is_dense

_LOCAL = ("params", "param_names", "foreach", "fused", "capturable")  # These stay as the loading optimizer has them.


class OptimizerState:
    """`modules` are all those in the checkpoint, by name."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, modules: Mapping[str, Weights], rank: int) -> None:
        self.name, self.optimizer, self.rank = name, optimizer, rank
        self.kind = type(optimizer).__name__
        self.packed = optimizer.state_dict()
        known: dict[int, str] = {}
        for title, weights in modules.items():
            for key, weight in weights.parameters.items():
                known.setdefault(id(weight), f"{title}.{key}")
        self.groups: list[dict[int, tuple[str, torch.Tensor]]] = []  # By the optimizer's numbers.
        for group, packed in zip(optimizer.param_groups, self.packed["param_groups"], strict=True):
            pairs = list(zip(packed["params"], group["params"], strict=True))
            if strays := [each for _, each in pairs if id(each) not in known]:
                raise Refusal(
                    f"{name} has a parameter, {describe(strays[0])}, that is not the model's.\n"
                    "  Make the optimizer after parallelize, and pass any other module that it trains as a keyword."
                )
            self.groups.append({number: (known[id(each)], each) for number, each in pairs})
        self.members = {number: pair for group in self.groups for number, pair in group.items()}

    def split(self, pieces: dict[str, Piece]) -> dict[str, Any]:
        """Add this rank's tensors to `pieces`, and return the rest, which is the same on every rank."""
        values: dict[str, dict[str, Any]] = {}
        tensors: dict[str, dict[str, str]] = {}
        for number, (parameter, _) in self.members.items():
            for field, value in self.packed["state"].get(number, {}).items():
                if isinstance(value, torch.Tensor) and is_dense(value) and value.dim():
                    key = tensors.setdefault(parameter, {})[field] = f"{self.name}/{parameter}/{field}"
                    if piece := written_piece(value, self.rank):
                        pieces[key] = piece
                else:
                    values.setdefault(parameter, {})[field] = whole_of(value)
        settings = [{key: each[key] for key in each if key not in _LOCAL} for each in self.packed["param_groups"]]
        groups = {parameter: index for index, group in enumerate(self.groups) for parameter, _ in group.values()}
        return {"kind": self.kind, "settings": settings, "groups": groups, "values": values, "tensors": tensors}

    def _settings(self, index: int, saved: Mapping[str, Any]) -> dict[str, Any]:
        homes = {saved["groups"][parameter]: parameter for parameter, _ in self.groups[index].values()}
        if len({repr(saved["settings"][home]) for home in homes}) > 1:
            first, *_, last = homes.values()
            raise Refusal(f"it has other settings for {first!r} than for {last!r}, which {self.name} has in one group.")
        return saved["settings"][next(iter(homes), min(index, len(saved["settings"]) - 1))]

    def check(self, saved: Mapping[str, Any]) -> None:
        trained = {name for name, _ in self.members.values()}
        if saved["kind"] != self.kind:
            raise Refusal(f"its {self.name} is {saved['kind']}, and the one given is {self.kind}.")
        if odd := sorted(trained ^ saved["groups"].keys()):
            has, lacks = ("the one given", "it") if odd[0] in trained else ("it", "the one given")
            raise Refusal(f"its {self.name} differs: {has} trains {odd[0]!r}, and {lacks} does not.")

    def join(self, saved: Mapping[str, Any], stored: Mapping[str, Any], pieces: dict[str, Piece]) -> dict[str, Any]:
        """What `load_state_dict` is to get, once the tensors that this adds to `pieces` have been read."""
        state = {}
        for number, (parameter, weight) in self.members.items():
            fields = dict(saved["values"].get(parameter, {}))
            for field, key in saved["tensors"].get(parameter, {}).items():
                fields[field] = room_for(weight, key, stored[key], pieces)
            if fields:
                state[number] = fields
        groups = [each | self._settings(index, saved) for index, each in enumerate(self.packed["param_groups"])]
        return {"state": state, "param_groups": groups}
