"""Running a graph node by node, for whatever follows Python calls: `torch.compile`, `torch.export` or an analysis."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from graphmod import internals
from graphmod.ir import formulas, standard
from graphmod.ir.inputs import bind_inputs, check_inputs
from graphmod.ir.labels import Origin
from graphmod.ir.lowering import opens
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Declared, Entry, Formula, Held, Ref, Structure
from graphmod.runtime.executor import Executed
from graphmod.tables import map_leaves, map_type
from graphmod.tracing.audit import audit
from graphmod.tracing.entry_check import EntryCheck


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


def _step(graph: nn.Module, entry: Entry) -> Step:
    target, args, kwargs = map_type(
        Held, lambda held: getattr(graph, held.key), (entry.target, entry.args, entry.kwargs)
    )
    return Step(Ref(0), Kind.CALL, target, args, kwargs, Origin(entry.name))


def _leaves_no_trace(step: Step) -> bool:
    graph: Any = step.target
    if isinstance(graph, Declared):
        return True
    if any(True for module in step.modules for _ in module.buffers()):
        return False
    if isinstance(graph, Executed) and graph._inputs() and opens(graph) and not standard.is_intercepted(graph):
        structure: Any = graph._structure
        return all(_leaves_no_trace(_step(graph, entry)) for entry in structure.entries)
    return audit(step, EntryCheck()) is None


def repeatable_types(graph: nn.Module, structure: Structure) -> dict[int, type]:
    """The entries that are to be recomputed, and that a second call leaves no trace of, with their targets' types."""
    steps = {index: _step(graph, entry) for index, entry in enumerate(structure.entries) if entry.marks.recompute}
    return {index: type(step.target) for index, step in steps.items() if _leaves_no_trace(step)}


def _on_copies(target: Any, operands: Any, keywords: dict[str, Any]) -> Any:
    """A node that works in place must find its operands unchanged when it is recomputed."""
    operands, keywords = map_type(torch.Tensor, torch.clone, (operands, keywords))
    return target(*operands, **keywords)


def _still_harmless(module: Any) -> bool:
    return not getattr(module, "inplace", False) and not internals.has_pre_hook(module)


def interpret(
    graph: nn.Module,
    structure: Structure,
    harmless: tuple[type | bool, ...],
    repeatable: dict[int, type],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    declared = [structure.entries[index] for index in structure.inputs]
    args = bind_inputs(declared, args, kwargs)
    check_inputs(declared, args)
    values = dict(zip(structure.inputs, args, strict=True))

    recomputes = torch.compiler.is_dynamo_compiling() and not internals.is_exporting() and torch.is_grad_enabled()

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
                if recomputes and type(target) is repeatable.get(index):
                    call = functools.partial(_on_copies, target)
                    values[index] = checkpoint(call, operands, keywords, use_reentrant=False)
                else:
                    values[index] = target(*operands, **keywords)
            except Exception as error:
                if not torch.compiler.is_compiling():
                    error.add_note(f"in {Origin(entry.name, entry.site).title(target)}")
                raise
    return map_leaves(resolve, structure.outputs)
