"""A run: one forward pass whose every node can be looked at, and differentiated as in nngraph."""

import difflib
from typing import Any

import torch

from graphmod.calls.call import gather
from graphmod.errors import GraphError, describe
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Kind
from graphmod.ir.structure import Ref
from graphmod.runtime import blame
from graphmod.runtime.binding import Mode
from graphmod.runtime.executor import Executor
from graphmod.sharding.shards import Shards, cut_up, join
from graphmod.sharding.transfers import move
from graphmod.tables import children, leaves, map_leaves, map_type, refill
from graphmod.tracing.specs import Axis, Partition, TensorSpec

_TAPPED = Mode(tapped=True)


def _is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _own_leaf(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_differentiable(tensor):
        return tensor
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()


def _grad_of(leaf: Any) -> torch.Tensor | None:
    if not _is_differentiable(leaf):
        return None
    return leaf.grad if leaf.requires_grad and leaf.grad is not None else torch.zeros_like(leaf)


def _grads_by_rows(value: Shards) -> list[Any]:
    """One for each group, which is the sum of its workers'."""
    grads: list[Any] = [_grad_of(piece) for piece in value.pieces]
    if grads[0] is None:
        return grads[:: value.degree]
    groups = [grads[first : first + value.degree] for first in range(0, len(grads), value.degree)]
    return [sum((move(each, first.device) for each in others), first) for first, *others in groups]


def _pair_up(output: Any, grad: Any, path: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each output tensor with its gradient. None stands for no gradient, at any depth."""
    if grad is None:
        return []
    if (items := children(output)) is not None:
        given = children(grad)
        if isinstance(output, dict) and isinstance(grad, dict):
            given = [grad.get(key) for key in output] if grad.keys() <= output.keys() else None
        if given is not None and len(given) == len(items):
            pairs = enumerate(zip(items, given, strict=True))
            return [pair for place, (item, each) in pairs for pair in _pair_up(item, each, f"{path}[{place}]")]
    elif not _is_differentiable(output):
        return []
    elif isinstance(grad, torch.Tensor) and grad.shape == output.shape:
        return [(output, move(grad, output.device))] if output.requires_grad else []
    raise GraphError(f"{path} does not match the output.\n  expected: {describe(output)}\n  received: {describe(grad)}")


class Run:
    """One forward pass, made by `graph.run` or `model.run`. It keeps the value of every node.

    Every floating or complex input is differentiated, whatever its `requires_grad`, and is itself left unchanged.
    A node is given by its name, dotted inside a nested graph, or as the node itself.
    """

    output: Any
    """What a plain call would have returned."""

    def __init__(
        self,
        executor: Executor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mode: Mode = _TAPPED,
        target: Any = None,
    ) -> None:
        self._plan = executor.plan
        self._module, self._trail, self._differentiated = executor.module, Trail(), False
        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = map_type(torch.Tensor, _own_leaf, executor.bind(args, kwargs))
            self._inputs = (*args, *kwargs.values())
            self._execution = executor.execute(args, kwargs, mode, target, self._trail)
            self.output = executor.results(self._execution)[1 if mode.loss else 0]
        self._lowered = self._execution.course.program.lowered
        pieces = [leaf.pieces if isinstance(leaf, Shards) else leaf for leaf in leaves(self._execution.values)]
        self._kept = [tensor for tensor in leaves(pieces, torch.Tensor) if tensor.grad_fn]
        for tensor in self._kept:
            tensor.retain_grad()

    @property
    def code(self) -> str:
        """The generated `torch.fx` code that ran."""
        return self._execution.course.code

    def backward(self, grad_output: Any = None, *, retain_graph: bool = False) -> tuple[Any, ...]:
        """Add to the parameters' gradients, and return one gradInput for each input.

        `grad_output` is nested like the output, may be on any device, and may be left out for a scalar. A gradInput
        is nested like its input: zeros where that was not used, and None where it cannot be differentiated.
        """
        if grad_output is None:
            if not isinstance(self.output, torch.Tensor) or self.output.numel() != 1:
                raise GraphError(f"backward needs a grad_output, since the output is {describe(self.output)}.")
            grad_output = torch.ones_like(self.output)
        pairs = _pair_up(self.output, grad_output, "grad_output")
        for tensor in self._kept + leaves(self._inputs, torch.Tensor):
            if tensor.requires_grad:
                tensor.grad = None
        if pairs:
            outputs, grads = zip(*pairs, strict=True)
            blame.backward(outputs, grads, self._trail, retain_graph=retain_graph)
        self._differentiated = True
        return tuple(map_leaves(_grad_of, value) for value in self._inputs)

    def value(self, node: Any) -> Any:
        """A node's result for the whole batch, detached."""
        with torch.no_grad():
            whole = gather(self._execution.call, self._held(node), None)
        return map_type(torch.Tensor, torch.Tensor.detach, whole)

    def grad(self, node: Any) -> Any:
        """The gradient at a node's result for the whole batch, summed over all that read it."""

        def whole(leaf: Any) -> Any:
            if not isinstance(leaf, Shards):
                return _grad_of(leaf)
            grads = _grads_by_rows(leaf)
            if grads[0] is None or not isinstance(leaf.spec, TensorSpec):
                return None
            if leaf.spec.axis:
                return join(grads, leaf.spec, leaf.spec.device)
            return sum(move(each, leaf.spec.device) for each in grads)

        self._require_backward()
        return map_leaves(whole, self._held(node))

    def grad_shards(self, node: Any) -> list[Any]:
        """The gradient at a node as a list of pieces in the order of the rows, each on its device.

        Each piece is nested like the node's value. A node that ran whole has one piece. Where a table mixes the two,
        an entry that ran whole is in the first piece, and is None in the others.
        """
        self._require_backward()
        columns: list[list[Any]] = []
        for ref in leaves(self._tap(node)):
            if not isinstance(ref, Ref):
                columns.append([None])
                continue
            partition, axes = self._partition_of(ref)
            supply = iter(axes)
            for leaf in leaves(self._value_of(ref)):
                axis = next(supply, None) if isinstance(leaf, torch.Tensor | Shards) else None
                if isinstance(leaf, Shards):
                    columns.append(_grads_by_rows(leaf))
                elif (grad := _grad_of(leaf)) is not None and partition and len(partition.sizes) == 1:
                    columns.append([move(grad, partition.devices[0])])
                elif grad is not None and partition and axis:
                    lane = partition.lane(0)
                    columns.append(list(map(move, cut_up(grad, axis, lane.sizes), lane.devices)))
                else:
                    columns.append([grad])
        held, count = self._held(node), max(map(len, columns), default=1)
        return [refill(held, [column[k] if k < len(column) else None for column in columns]) for k in range(count)]

    def _require_backward(self) -> None:
        if not self._differentiated:
            raise GraphError("there are no gradients yet: call run.backward(grad_output) first.")

    def _tap(self, node: Any) -> Any:
        taps = self._lowered.taps
        if isinstance(node, str):
            if node in taps:
                return taps[node]
            close = difflib.get_close_matches(node, taps, 3) or list(taps)[:8]
            raise GraphError(f"no node is named {node!r}. There are: {', '.join(map(repr, close)) or 'none'}.")
        names = self._lowered.tokens.get(getattr(node, "_token", -1), [])
        if len(names) != 1:
            problem = (
                f"runs as {', '.join(map(repr, names))}: give one of those names" if names else "is not in this graph"
            )
            raise GraphError(f"{node!r} {problem}.")
        return taps[names[0]]

    def _held(self, node: Any) -> Any:
        return map_type(Ref, self._value_of, self._tap(node))

    def _value_of(self, ref: Ref) -> Any:
        return self._execution.values[ref]

    def _partition_of(self, ref: Ref) -> tuple[Partition | None, list[Axis | None]]:
        """How an input, or a value that passed through a table untouched, is shared out.

        The latter is never sent anywhere, so its gradient is cut only when someone asks for the pieces.
        """
        passing = {step.ref: step for step in self._lowered.steps if step.kind in (Kind.TAP, Kind.LEAVE)}

        def chain(ref: Ref) -> list[Ref]:
            refs = [ref]
            while refs[-1] in passing:
                refs.append(passing[refs[-1]].operands[0])
            return refs

        *links, source = chain(ref)
        if source not in self._lowered.inputs and not any(passing[link].kind is Kind.LEAVE for link in links):
            return None, []
        layouts = [region.layout for region in self._execution.course.regions]
        used = [
            (placement.partition, [spec.axis for spec in leaves(specs, TensorSpec)])
            for layout in layouts
            for _, placement in layout.split
            if placement and not layout.alone
            for operand, specs in placement.operands.items()
            if chain(operand)[-1] == source
        ]
        if used:
            return max(used, key=lambda pair: any(pair[1]))
        for step in self._lowered.steps:
            if step.kind is Kind.ENTER and any(chain(operand)[-1] == source for operand in step.operands):
                inside = [each for each in self._lowered.steps if each.table == step.table and each.kind is Kind.CALL]
                if any(chain(operand)[-1] == source for each in inside for operand in each.operands):
                    break  # Something read it whole.
                batch = next(layout.batches[step.ref] for layout in layouts if step.ref in layout.batches)
                shapes = [leaf.shape for leaf in leaves(self._execution.values[ref], (torch.Tensor, Shards))]
                holds_rows = [shape[batch.dim : batch.dim + 1] == (batch.partition.rows,) for shape in shapes]
                return batch.partition, [Axis(batch.dim) if holds else None for holds in holds_rows]
        return None, []
