"""A model's tensors, in groups that have to stay on one device."""

from collections.abc import Iterable

import networkx
import torch
from torch import nn

from graphmod.calls.owners import own_tensors
from graphmod.ir.steps import Step


class Parcels:
    """A module's own tensors stay together, and so do modules that share one, or that are inside one of `closed`."""

    def __init__(self, module: nn.Module, closed: Iterable[Step]) -> None:
        self.paths = {inner: path for path, inner in module.named_modules() if own_tensors(inner)}
        groups = networkx.utils.UnionFind(self.paths)
        holders: dict[int, tuple[torch.Tensor, nn.Module]] = {}
        together = [self._inside(step.modules) for step in closed]
        for inner in module.modules():
            together += [[inner, holders.setdefault(id(each), (each, inner))[1]] for each in own_tensors(inner)]
            if nn.utils.parametrize.is_parametrized(inner):
                together.append(self._inside([inner]))
        for modules in together:
            groups.union(*modules)
        numbers: dict[nn.Module, int] = {}
        self.of = {inner: numbers.setdefault(groups[inner], len(numbers)) for inner in self.paths}
        self.count = len(numbers)
        self.tensors = [(each, self.of[inner]) for each, inner in holders.values() if not nn.parameter.is_lazy(each)]
        self.places = {id(tensor): place for place, (tensor, _) in enumerate(self.tensors)}

    def _inside(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        return [inner for outer in modules for inner in outer.modules() if inner in self.paths]

    def used_by(self, step: Step, operands: Iterable[torch.Tensor]) -> tuple[int, ...]:
        """Places in `tensors`. `operands` are a graph's own tensors that the step takes."""
        tensors = [*[tensor for inner in self._inside(step.modules) for tensor in own_tensors(inner)], *operands]
        return tuple(dict.fromkeys(self.places[id(each)] for each in tensors if id(each) in self.places))
