"""The tensor that stands on every rank for a weight, a gradient or an optimizer's state which is not whole on all.

It has the whole shape, and holds this rank's piece. Element-wise operators run on the pieces, a norm takes one
all-gather of numbers, and any other operator runs on every rank on the gathered tensor. A plain tensor that meets one
means the whole, the same on every rank.
"""

import copy
import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from graphmod import internals
from graphmod.distributed import votes
from graphmod.distributed.operators import Need, need_of
from graphmod.distributed.world import World, start_all_gather
from graphmod.errors import GraphError, describe
from graphmod.sharding.holdings import Sharding, Share
from graphmod.tables import leaves, map_type
from graphmod.tracing.specs import Distributed

PATIENCE = datetime.timedelta(seconds=30)
_DATA: Any = torch.Tensor.data
_CURE = "  On all ranks, call gm.gather_state_dict(model), gm.save_checkpoint, or full_tensor() of the tensor."


class _View(NamedTuple):
    """`take` makes the view, given all of `base`."""

    base: "ShardedTensor"
    take: Callable[[torch.Tensor], torch.Tensor]


class ShardedTensor(torch.Tensor, Distributed):
    piece: torch.Tensor  # Empty on a rank that holds none of it. A view has its base's.
    sharding: Sharding
    world: World
    _memory: object  # The same on aliases.
    _view: _View | None = None
    title = "a weight"
    FIELDS = ("piece", "sharding", "world", "_memory", "_view", "title")

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        need, kwargs = need_of(operator), kwargs or {}
        result = _RULES[need](operator, args, kwargs) if need in _RULES else NotImplemented
        if result is NotImplemented:
            result = operator.decompose(*args, **kwargs) if internals.is_composite(operator) else NotImplemented
        return _on_wholes(operator, args, kwargs) if result is NotImplemented else result

    def is_in(self, sharding: Sharding) -> bool:
        """Whether `piece` is this rank's share under that sharding."""
        return self._view is None and self.sharding == sharding

    @property
    def share(self) -> Share | None:
        return self.sharding.share(self.shape, self.world.rank)

    @property
    def is_whole_here(self) -> bool:
        return self.sharding.is_whole_at(self.world.rank)

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """What goes with `piece`, of a plain tensor of this shape."""
        return self.sharding.piece_of(whole, self.world.rank)

    def full_tensor(self) -> torch.Tensor:
        """All of it, as a plain tensor. Every rank must call this."""
        return _Gather.apply(self)

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._view:
            raise GraphError("a view of a sharded tensor cannot be given other data. Use copy_.")
        if not isinstance(value, ShardedTensor) or not value.is_in(self.sharding):
            value = shard(whole_of(value.detach()), self.sharding, self.world)
        _DATA.__set__(self, value)
        self.world.writes += not self.world.apart
        self.piece.data, self._memory = value.piece, value._memory

    def resize_(self, *size: Any, **options: Any) -> Any:
        self.data = whole_of(self.detach()).resize_(*size, **options)
        return self

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        whole = self.full_tensor().numpy(force=force)
        whole.flags.writeable = False  # It is a copy, so a write would be lost.
        return whole

    def data_ptr(self) -> int:
        """It tells tensors apart, as a pointer would, and is no address that a kernel could read."""
        return (1 << 62) + id(self._memory) + int(self.storage_offset()) * self.element_size()

    def untyped_storage(self) -> Any:
        raise GraphError(f"{describe(self)} is spread over ranks, so this rank does not have its memory.\n{_CURE}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise GraphError(f"{describe(self)} is spread over ranks, so it cannot be pickled or saved as it is.\n{_CURE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        if not isinstance(self, nn.Parameter) and self.is_leaf:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """With no values, so that one rank can print it alone."""
        return f"ShardedTensor({describe(self)}, {'a view of one ' if self._view else ''}{self.sharding})"


internals.allow_foreach(ShardedTensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> torch.Tensor:
        return _on_wholes(torch.ops.aten.clone.default, (tensor,), {})

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def wrap(
    piece: torch.Tensor, like: torch.Tensor, sharding: Sharding, world: World, memory: object = None
) -> ShardedTensor:
    """The tensor with the shape and strides of `like`, of which `piece` is this rank's part."""
    if internals.is_lazy_view(piece):  # Dispatch would overlook that.
        piece = piece.resolve_conj().resolve_neg()
    tensor = internals.wrapper_tensor(ShardedTensor, like, piece.dtype, piece.device)
    tensor.piece, tensor.sharding, tensor.world, tensor._memory = piece, sharding, world, memory or object()
    return tensor


def shard(whole: torch.Tensor, sharding: Sharding, world: World) -> ShardedTensor:
    """A copy of a tensor that every rank has."""
    with torch.no_grad():
        piece = sharding.piece_of(whole, world.rank).to(world.device, copy=True)
    return wrap(piece, torch.empty_like(whole, device="meta"), sharding, world)


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that users and libraries have set."""
    own = tensor.FIELDS if isinstance(tensor, ShardedTensor) else ()
    return {key: each for key, each in vars(tensor).items() if key not in own}


def piece_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.piece if isinstance(tensor, ShardedTensor) else tensor


def whole_of(value: Any) -> Any:
    """A tensor, or a table of them, with every sharded one gathered."""
    return map_type(ShardedTensor, ShardedTensor.full_tensor, value)


def _blank(like: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _meet(world: World, operator: Any, shapes: Sequence[Sequence[int]]) -> None:
    """A vote before the collectives of an operator, so that code which only some ranks run is an error, not a hang."""
    more = f" and {len(shapes) - 1} more" if len(shapes) > 1 else ""
    occasion = f"computing {operator} of a sharded tensor of shape {list(shapes[0])}{more}"
    votes.Vote(world, occasion).result(patience=PATIENCE)


def _all_gather(tensor: ShardedTensor, whole: torch.Tensor) -> None:
    """Fill `whole` on every rank, by a broadcast from each supplier."""
    for rank in tensor.sharding.suppliers:
        share = tensor.sharding.share(whole.shape, rank)
        assert share
        direct = share.is_view and share.of(whole).is_contiguous()
        room = share.of(whole) if direct else whole.new_empty(share.shape(whole.shape))
        if rank == tensor.world.rank:
            room.copy_(tensor.piece)
        if room.numel():  # As bytes, since gloo knows only some dtypes.
            dist.broadcast(room.reshape(room.numel()).as_strided([room.numel()], [1]).view(torch.uint8), rank)
        if not direct:
            share.put(room, whole)


def _on_wholes(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gather the operands, run the operator on every rank, and keep this rank's part of what it wrote."""
    sharded = {id(each): each for each in leaves((args, kwargs), ShardedTensor)}
    bases = {id(each._memory): each._view.base if each._view else each for each in sharded.values()}
    wholes = {key: _blank(base, base.device) for key, base in bases.items()}
    world = next(iter(bases.values())).world
    if not world.apart:
        _meet(world, operator, [base.shape for base in bases.values()])
    for key, base in bases.items():
        if not world.apart:
            _all_gather(base, wholes[key])
        elif base.is_whole_here:
            wholes[key].copy_(base.piece)
        else:
            raise GraphError(
                f"a node reaches {base.title} from outside the graph, and rank {world.rank} does not hold all of it.\n"
                "  Make it an argument of the node, or a weight of its module."
            )
    views = {key: wholes[id(each._memory)] for key, each in sharded.items()}
    views |= {key: each._view.take(views[key]) for key, each in sharded.items() if each._view}
    operands = {key: view.resolve_conj().resolve_neg() for key, view in views.items()}
    plain_args, plain_kwargs = map_type(ShardedTensor, lambda each: operands[id(each)], (tuple(args), kwargs))
    result = operator(*plain_args, **plain_kwargs)
    written = leaves(internals.written_arguments(operator, args, kwargs), ShardedTensor)
    if "batch_norm" in str(operator):  # Its schema leaves out that it updates the statistics.
        written = [each for each in sharded.values() if not each.requires_grad]
    for each in written:
        if operands[id(each)] is not views[id(each)]:
            views[id(each)].copy_(operands[id(each)])
        each.piece.copy_(each.own_part(wholes[id(each._memory)]))
    originals = {id(operands[id(each)]): each for each in written}
    return map_type(torch.Tensor, lambda each: originals.get(id(each), each), result)


def _alias(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    with torch.inference_mode(tensor.is_inference()):
        alias = wrap(tensor.piece.detach(), tensor, tensor.sharding, tensor.world, tensor._memory)
    alias._view, alias.title = tensor._view, tensor.title
    return alias


def _view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    if internals.is_composite(operator):  # As `reshape` is, which may have to copy.
        return NotImplemented
    base, earlier = tensor._view or _View(_alias(None, (tensor,), {}), lambda whole: whole)
    made = operator(earlier(_blank(base, "meta")), *rest, **kwargs)

    def lazy(like: torch.Tensor, place: int | None) -> ShardedTensor:
        def take(whole: torch.Tensor) -> torch.Tensor:
            result = operator(earlier(whole), *rest, **kwargs)
            return result if place is None else result[place]

        with torch.inference_mode(tensor.is_inference()):
            view = internals.wrapper_tensor(ShardedTensor, like, like.dtype, tensor.device)
        vars(view).update(piece=base.piece, sharding=base.sharding, world=base.world, _memory=base._memory)
        view._view = _View(base, take)
        return view

    return lazy(made, None) if isinstance(made, torch.Tensor) else [lazy(each, at) for at, each in enumerate(made)]


def _shape(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)


def _lead(operands: Sequence[Any], written: Sequence[Any]) -> ShardedTensor | None:
    """The tensor on whose pieces an element-wise operator can run, if there is one."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    lead = next((each for each in written or tensors if isinstance(each, ShardedTensor)), None)
    if lead is None or lead._view or lead.world.apart:
        return None
    if not all(_is_aligned(each, lead) for each in written or (tensors if lead.dim() == 0 else ())):
        return None
    shapes = [each.shape for each in tensors if each.dim() and each.shape != lead.shape]
    if shapes and torch.broadcast_shapes(lead.shape, *shapes) != lead.shape:
        return None
    return lead if all(each.layout is torch.strided for each in tensors) or not lead.sharding.sliced else None


def _is_aligned(tensor: Any, lead: ShardedTensor) -> bool:
    if not isinstance(tensor, ShardedTensor) or tensor._view:
        return False
    return tensor is lead or (tensor.shape == lead.shape and tensor.sharding == lead.sharding)


def _beside(operand: Any, lead: ShardedTensor) -> Any:
    """The part of an operand that goes with this rank's piece of `lead`."""
    if not isinstance(operand, torch.Tensor):
        return operand
    if _is_aligned(operand, lead):
        return piece_of(operand)
    if isinstance(operand, ShardedTensor):
        operand = _on_wholes(torch.ops.aten.clone.default, (operand,), {})
    if operand.dim() == 0 or lead.is_whole_here:
        return operand
    return lead.own_part(operand.expand(lead.shape) if operand.layout is torch.strided else operand)


def _result(piece: torch.Tensor, lead: ShardedTensor, kwargs: dict[str, Any]) -> ShardedTensor:
    order = kwargs.get("memory_format") or torch.preserve_format
    if order is torch.preserve_format:
        return wrap(piece, lead, lead.sharding, lead.world)
    return wrap(piece, torch.empty(lead.shape, device="meta", memory_format=order), lead.sharding, lead.world)


def _elements(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is not None and device.type == "meta":
        return operator(_blank(args[0], "meta"), *args[1:], **kwargs)
    written = internals.written_arguments(operator, args, kwargs)
    lead = _lead([*args, *kwargs.values()], written)
    if lead is None or device not in (None, lead.device):
        return NotImplemented
    pieces = [_beside(each, lead) for each in args]
    options = {key: _beside(each, lead) for key, each in kwargs.items()}
    if lead.world.rank not in lead.sharding.ranks:
        options.pop("memory_format", None)
    piece = operator(*pieces, **options)
    if not written:
        return _result(piece, lead, kwargs)
    torch.autograd.graph.increment_version(piece)
    lead.world.note_writes(1, [*args, *kwargs.values()])
    return lead


def _alike_leads(columns: list[list[torch.Tensor]]) -> list[ShardedTensor | None]:
    """Each row's lead, if all rows are as an optimizer's: plain throughout, or of one shape and sharding."""

    def kind(tensor: torch.Tensor) -> Any:
        return (
            (tensor.sharding, tensor.shape, tensor._view is None, tensor.world)
            if type(tensor) is ShardedTensor
            else None
        )

    first, *others = [list(map(kind, column)) for column in columns]
    if any(each != first for each in others) or any(not each[2] or each[3].apart for each in first if each):
        return []
    return [tensor if isinstance(tensor, ShardedTensor) else None for tensor in columns[0]]


def _lists(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A foreach or fused operator, in whose lists plain tensors may stand among sharded ones."""
    lists = {at: each for at, each in enumerate(args) if isinstance(each, list) and each}
    written = [each for each in internals.written_arguments(operator, args, kwargs) if isinstance(each, list) and each]
    if leaves([[each for at, each in enumerate(args) if at not in lists], kwargs], ShardedTensor):
        return NotImplemented
    columns = {at: each for at, each in lists.items() if isinstance(each[0], torch.Tensor)}
    pieces, leads = list(args), _alike_leads(list(columns.values()))
    if leads:
        for at, column in columns.items():
            pieces[at] = list(map(piece_of, column))
    else:
        for place, row in enumerate(zip(*lists.values(), strict=True)):
            lead = None
            if any(isinstance(each, ShardedTensor) for each in row):
                lead = _lead(row, [each[place] for each in written])
                if lead is None:
                    return NotImplemented
            leads.append(lead)
        for at, column in columns.items():
            pieces[at] = [
                _beside(each, lead) if lead is not None else each for each, lead in zip(column, leads, strict=True)
            ]
    results = operator(*pieces, **kwargs)
    if written:
        sharded = [lead for lead in leads if lead is not None]
        torch.autograd.graph.increment_version([lead.piece for lead in sharded])
        sharded[0].world.note_writes(len(sharded), [*args, *kwargs.values()])
        return results
    return [each if lead is None else _result(each, lead, {}) for each, lead in zip(results, leads, strict=True)]


def _in_pieces(tensors: Sequence[torch.Tensor]) -> list[ShardedTensor]:
    """The sharded ones, or none if any of them must be gathered."""
    sharded = [each for each in tensors if isinstance(each, ShardedTensor)]
    return [] if any(each._view or each.world.apart for each in sharded) else sharded


def _unscale(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grads, found_inf, inverse_scale = args
    if not (sharded := _in_pieces(grads)):
        return NotImplemented
    _meet(sharded[0].world, operator, [each.shape for each in sharded])
    operator(list(map(piece_of, grads)), found_inf, inverse_scale)
    dist.all_reduce(found_inf, dist.ReduceOp.MAX)
    return None


def _norm(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The norm of the norms of the pieces."""
    many = not isinstance(args[0], torch.Tensor)
    tensors, order = args[0] if many else [args[0]], args[1] if len(args) > 1 else 2
    along = not many and len(args) > 2 and (args[2] is not None or any(args[3:]))
    if along or not (sharded := _in_pieces(tensors)) or not all(each.numel() for each in sharded):
        return NotImplemented
    world = sharded[0].world
    _meet(world, operator, [each.shape for each in sharded])
    neutral, operands = math.inf if order < 0 else 0.0, []
    for each in tensors:
        counted = not isinstance(each, ShardedTensor) or (world.rank in each.sharding.suppliers and each.piece.numel())
        operands.append(piece_of(each) if counted else each.piece.new_full([1], neutral))
    norms = operator(operands, *args[1:], **kwargs) if many else [operator(operands[0], *args[1:], **kwargs)]
    places = [at for at, each in enumerate(tensors) if isinstance(each, ShardedTensor)]
    parts, work = start_all_gather(torch.stack([norms[at].double() for at in places]), world.default, world.size)
    work.wait()
    totals = parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, 0)
    for at, total in zip(places, totals, strict=True):
        norms[at] = total.to(norms[at].dtype, copy=True)
    return norms if many else norms[0]


def _refuse(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    raise GraphError(
        f"{operator} works on a tensor's memory, and this one is spread over ranks.\n"
        "  It already stands for the whole tensor on every rank. For a plain copy, call its full_tensor() on all."
    )


_RULES: dict[Need, Callable[[Any, Any, dict[str, Any]], Any]] = {
    Need.ALIAS: _alias,
    Need.VIEW: _view,
    Need.SHAPE: _shape,
    Need.ELEMENTS: _elements,
    Need.LISTS: _lists,
    Need.UNSCALE: _unscale,
    Need.NORM: _norm,
    Need.REFUSED: _refuse,
}
