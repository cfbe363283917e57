"""Running a graph node by node, for whatever follows Python calls: `torch.compile`, `torch.export` or an analysis."""

from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir import formulas, standard
from graphmod.ir.inputs import bind_inputs, check_inputs
from graphmod.ir.labels import Origin
from graphmod.ir.structure import Declared, Formula, Held, Ref, Structure
from graphmod.runtime.executor import Executed
from graphmod.tables import map_leaves, map_type


def harmless_types(graph: nn.Module, structure: Structure) -> tuple[type | bool, ...]:
    """For each entry, whether it leaves its operands alone, which a compiler cannot work out for itself.

    For a module that does, this gives its type, since the module may yet be replaced.
    """
    types: list[type | bool] = []
    known: dict[Any, bool] = {}
    for entry in structure.entries:
        target = getattr(graph, entry.target.key) if isinstance(entry.target, Held) else entry.target
        if not isinstance(target, nn.Module):
            harmless = standard.is_standard_target(target) and not standard.writes_first_operand(
                target, entry.args, entry.kwargs
            )
        elif (harmless := known.get(target)) is None:  # type: ignore[assignment]
            own = standard.is_standard_module(target) and not standard.writes_first_operand(target, (), {})
            harmless = known[target] = own or (isinstance(target, Executed) and target._inputs() is not None)
        types.append(type(target) if harmless and isinstance(target, nn.Module) else harmless)
    return tuple(types)


def _still_harmless(module: Any) -> bool:
    return not getattr(module, "inplace", False) and not internals.has_pre_hook(module)


def interpret(
    graph: nn.Module, structure: Structure, harmless: tuple[type | bool, ...], args: Any, kwargs: dict[str, Any]
) -> Any:
    declared = [structure.entries[index] for index in structure.inputs]
    args = bind_inputs(declared, args, kwargs)
    check_inputs(declared, args)
    values = dict(zip(structure.inputs, args, strict=True))

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Formula):
            return formulas.evaluate(leaf, resolve, lambda function, *operands: function(*operands), graph.training)
        return (
            values[leaf.index]
            if isinstance(leaf, Ref)
            else getattr(graph, leaf.key)
            if isinstance(leaf, Held)
            else leaf
        )

    def resolve_to_copy(leaf: Any) -> Any:
        return map_type(torch.Tensor, torch.clone, resolve(leaf)) if isinstance(leaf, Ref) else resolve(leaf)

    for index, entry in enumerate(structure.entries):
        if not isinstance(entry.target, Declared):
            target = resolve(entry.target)
            safe = harmless[index] is True or (type(target) is harmless[index] and _still_harmless(target))
            operands, keywords = map_leaves(resolve if safe else resolve_to_copy, (entry.args, entry.kwargs))
            try:
                values[index] = target(*operands, **keywords)
            except Exception as error:
                if not torch.compiler.is_compiling():
                    error.add_note(f"in {Origin(entry.name, entry.site).title(target)}")
                raise
    return map_leaves(resolve, structure.outputs)
