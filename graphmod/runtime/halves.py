"""Backward in two halves: first the gradients that other stages wait for, and later those of the weights.

The input half is one ordinary call of autograd, which is not asked for the weights of matrix products and convolutions.
So every node runs once, with its hooks and collectives, and frees what it has saved. Each such product leaves its input
and its result's gradient behind. The weight half multiplies the two, and communicates nothing.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from graphmod import internals
from graphmod.runtime import blame

# For each kind of autograd node: the name under which it saves its input, and the place of that among its operands.
# The weight comes next, and then a convolution's bias.
_CONVOLUTION, _TRANSPOSE = "ConvolutionBackward0", "TBackward0"
_PRODUCTS = {"AddmmBackward0": ("mat1", 1), "MmBackward0": ("self", 0), "BmmBackward0": ("self", 0)}
_PRODUCTS[_CONVOLUTION] = ("input", 0)
_SETTINGS = ("bias_sym_sizes_opt", "stride", "padding", "dilation", "transposed", "output_padding", "groups")
# What may lie between a weight and its product. These save no tensor, and do no arithmetic to speak of.
_RESHAPES = frozenset(
    f"{name}Backward0"
    for name in """
        T Transpose Permute View UnsafeView ReshapeAlias Expand Unsqueeze Slice Select Split SplitWithSizes ToCopy
    """.split()  # noqa: SIM905
)


class _Operand(NamedTuple):
    """A weight as a product takes it. `path` has the kinds of the nodes between the two."""

    edge: GradientEdge
    path: tuple[str, ...]
    leaf: Any  # The node that adds to the weight's `grad`.


@dataclass(eq=False)
class Product:
    """The part of one node's backward that is put off. `operands` go by their places after the input."""

    kind: str
    operands: dict[int, _Operand]
    input: torch.Tensor | None = None
    grad: torch.Tensor | None = None
    settings: list[Any] = field(default_factory=list)
    versions: tuple[int, ...] = ()

    def keep(self, node: Any, grad: torch.Tensor, *, copying: bool = False) -> None:
        saved = internals.saved_by(node, _PRODUCTS[self.kind][0]).detach()
        self.input, self.grad = (saved.clone(), grad.clone()) if copying else (saved, grad)
        self.versions = internals.version(self.input), internals.version(self.grad)
        if self.kind == _CONVOLUTION:
            self.settings = [internals.saved_by(node, name) for name in ("weight", *_SETTINGS)]

    def gradients(self) -> list[torch.Tensor]:
        """Of its `operands`."""
        assert self.input is not None and self.grad is not None
        if self.kind == _CONVOLUTION:
            wanted = [False, 0 in self.operands, 1 in self.operands]
            grads = torch.ops.aten.convolution_backward(self.grad, self.input, *self.settings, wanted)
            return [grads[1 + place] for place in self.operands]
        if self.operands[0].path[:1] == (_TRANSPOSE,):  # So the weight gets it in its own layout.
            return [(self.grad.mT @ self.input.conj()).mT]
        return [self.input.mH @ self.grad]

    def flops(self) -> float:
        assert self.input is not None and self.grad is not None
        if self.kind != _CONVOLUTION:
            return 2 * self.grad.numel() * self.input.shape[-1]
        weight, transposed = self.settings[0], self.settings[1 + _SETTINGS.index("transposed")]
        return 2 * (self.input if transposed else self.grad).numel() * weight.shape[1:].numel()

    def add_in_place(self) -> bool:
        """Where it can be done, one kernel makes a matrix's gradient and adds it to those of earlier micro-batches."""
        assert self.input is not None and self.grad is not None
        if self.kind == _CONVOLUTION or (operand := self.operands[0]).path not in ((), (_TRANSPOSE,)):
            return False
        weight = operand.leaf.variable
        total = weight.grad
        if total is None or total.layout is not torch.strided or total.dim() != 2:
            return False
        if any(getattr(weight, name) for name in internals.GRADIENT_HOOKS):
            return False
        total.addmm_(*((self.grad.mT, self.input.conj()) if operand.path else (self.input.mH, self.grad)))
        return True


def _operand(node: Any, number: int) -> _Operand | None:
    edge, path = GradientEdge(node, number), []
    while (kind := type(node).__name__) in _RESHAPES:
        path.append(kind)
        node = node.next_functions[0][0]
    return _Operand(edge, tuple(path), node) if kind == "AccumulateGrad" else None


def _is_plain(node: Any, kind: str) -> bool:
    """Not under a checkpoint or another hook on saved tensors, whose purpose is that the input is not kept."""
    names = (_PRODUCTS[kind][0], *(["weight"] if kind == _CONVOLUTION else []))
    saved = [internals.unpacked_tensor(node, name) for name in names]
    if not all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in saved):
        return False
    return type(saved[0]) is torch.Tensor and (kind != "AddmmBackward0" or internals.saved_by(node, "alpha") == 1)


class Survey(NamedTuple):
    products: dict[Any, Product]  # By node.
    leaves: list[Any]  # The nodes at which the input half ends.


def survey(roots: Iterable[Any], usable: Callable[[Any, str], bool] = _is_plain) -> Survey:
    """What can be put off of the backward from these nodes. A weight that is also used in another way cannot."""
    pending = list(dict.fromkeys(roots))
    seen, found = {None, *pending}, Survey({}, [])
    while pending:
        node = pending.pop()
        edges, kind = node.next_functions, type(node).__name__
        if not edges:
            found.leaves.append(node)
        elif "Checkpoint" in kind:  # A reentrant one refuses a backward that is only for some leaves.
            return Survey({}, [])
        elif kind in _PRODUCTS and edges[first := _PRODUCTS[kind][1]][0] is not None:  # Or else it might never run.
            weights = enumerate(edges[first + 1 :])
            operands = {place: operand for place, edge in weights if (operand := _operand(*edge))}
            if 0 in operands and usable(node, kind):
                found.products[node] = Product(kind, operands)
                edges = [edge for place, edge in enumerate(edges, -first - 1) if place not in operands]
        for source, _ in edges:
            if source not in seen:
                seen.add(source)
                pending.append(source)
    for node, product in list(found.products.items()):
        product.operands = {place: each for place, each in product.operands.items() if each.leaf not in seen}
        if not product.operands:
            del found.products[node]
    return found


def _keep(product: Product, kept: list[Product], copying: bool, grads: Sequence[torch.Tensor | None]) -> None:
    if (grad := grads[0]) is not None:
        product.keep(internals.running_node(), grad, copying=copying)
        kept.append(product)


class WeightHalf:
    """What the input half of one pass leaves.

    `unread` code may have put hooks on any tensor, and its backward may overwrite a gradient that other nodes got too,
    or the result that it has saved. That may be the input of a product, also in a later stage.
    """

    def __init__(self, *, unread: bool) -> None:
        self._unread, self._products = unread, list[Product]()
        self._fresh: list[torch.Tensor] = []

    def put_off(self, roots: Sequence[GradientEdge]) -> list[torch.Tensor] | None:
        """Returns the leaves whose gradients the input half is to make, or None if it is to make all."""
        if torch.is_anomaly_enabled():
            return None
        found = survey(root.node for root in roots)
        if not found.products:
            return None
        for node, product in found.products.items():
            node.register_prehook(functools.partial(_keep, product, self._products, self._unread))
        leaves = [node.variable for node in found.leaves]
        self._fresh = [leaf for leaf in leaves if leaf.grad is None]
        return leaves

    def secure(self, boxes: Sequence[Any]) -> None:
        """After the input half. A gradient that is still needed may also be a leaf's or a box's, and be added to."""
        grads = [each.grad for each in self._products if each.grad is not None]
        needed = {internals.storage_id(grad) for grad in grads if grad.layout is torch.strided}
        for holder in (*self._fresh, *boxes):
            grad = holder.grad
            if grad is not None and grad.layout is torch.strided and internals.storage_id(grad) in needed:
                holder.grad = grad.clone()
        self._fresh = []

    def run(self) -> None:
        """Add to the weights' gradients. Each product's tensors are freed as soon as it is done."""
        edges: list[GradientEdge] = []
        grads: list[torch.Tensor] = []
        with torch.no_grad(), blame.without_autocast(), torch.autograd.set_multithreading_enabled(False):
            for product in self._products:
                assert product.input is not None and product.grad is not None
                if (internals.version(product.input), internals.version(product.grad)) != product.versions:
                    raise RuntimeError(
                        "a layer's input or gradient was overwritten between the two halves of backward.\n"
                        '  Make that operation work out of place, or plan with schedule="1f1b".'
                    )
                if self._unread or not product.add_in_place():
                    edges += [each.edge for each in product.operands.values()]
                    grads += product.gradients()
                product.input, product.grad, product.settings = None, None, []
                # With one call at the end, a hook on a weight that is used twice still sees the sum.
                if edges and (not self._unread or product is self._products[-1]):
                    torch.autograd.backward(edges, grads)
                    edges, grads = [], []
        self._products.clear()
