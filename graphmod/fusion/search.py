"""Finding blocks among steps, and an order in which to run them. It looks at no shape but those of weights."""

import enum
import functools
import heapq
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from torch import nn

from graphmod import tables
from graphmod.calls.randomness import MAY_DRAW
from graphmod.devices import CPU, accelerators
from graphmod.fusion import costs, forms
from graphmod.fusion.blocks import Block, Group, Join
from graphmod.fusion.reach import Reach, differentiated, escaping
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.tracing.calls import words

Place = Callable[[Step], Hashable]  # Where a step runs, if it may be fused. Otherwise something false.
_EFFECTS = words("batch_norm instance_norm embedding embedding_bag backward register_hook retain_grad requires_grad_")
_DRAWING = ("Dropout", "RReLU", "Fractional", "Attention")


class _Effect(enum.Enum):
    NONE = "it may run at any time"
    DRAWS = "it keeps its turn among those that may draw random numbers"
    ANY = "nothing is moved past it"


def _effect(step: Step) -> _Effect:
    if step.kind is not Kind.CALL or not step.is_standard() or "out" in step.kwargs:
        return _Effect.ANY
    if isinstance(step.target, Composite) and (step.target.is_guard() or not step.target.static):
        return _Effect.ANY
    inner = [each for module in step.modules for each in module.modules()]
    names = () if inner else forms.operations_of(step.target)
    if any(vars(each).get("max_norm") is not None for each in inner) or not _EFFECTS.isdisjoint(names):
        return _Effect.ANY
    if any(name.startswith(("set_", "manual_seed", "seed")) for name in names):
        return _Effect.ANY
    draws = any("dropout" in vars(each) or any(word in type(each).__name__ for word in _DRAWING) for each in inner)
    return _Effect.DRAWS if draws or any(MAY_DRAW.search(name.removesuffix("_")) for name in names) else _Effect.NONE


def _bits(places: Iterable[int]) -> int:
    return functools.reduce(operator.or_, (1 << place for place in places), 0)


class _Search:
    """Among steps that have no effect but on buffers and on generators. Steps go by their places in the list."""

    def __init__(
        self,
        steps: Sequence[Step],
        ordered: Collection[Step],
        place: Place,
        kept: Collection[Ref],
        reach: Callable[[], Reach],
    ) -> None:
        self._steps, self._kept, self._reach, self._escaping = steps, kept, reach, escaping(steps, kept)
        self._at = {step.ref: at for at, step in enumerate(steps)}
        self._prices = costs.prices_on((*accelerators(), CPU)[0])
        self._data = [[self._at[ref] for ref in step.operands if ref in self._at] for step in steps]
        self._readers: list[list[int]] = [[] for _ in steps]
        for at, needs in enumerate(self._data):
            for need in needs:
                self._readers[need].append(at)
        self._needs, contested = self._with_turns(ordered)
        contested |= self._aliases()
        self._places = [at not in contested and place(step) for at, step in enumerate(steps)]
        self._keys: list[Hashable] = []
        numbers: dict[Hashable, int] = {}
        for step, where in zip(steps, self._places, strict=True):
            key = forms.key_of(step) if where else None
            self._keys.append(None if key is None else numbers.setdefault((where, key), len(numbers)))
        self._taken: set[int] = set()
        self._blocks: list[Block] = []

    def _with_turns(self, ordered: Collection[Step]) -> tuple[list[list[int]], set[int]]:
        """What each step waits for, and the steps that share a buffer with another."""
        needs, contested, latest = [], set[int](), dict[Hashable, int]()
        for at, step in enumerate(self._steps):
            buffers = {id(each) for module in step.modules for each in module.buffers()}
            if earlier := [latest[key] for key in buffers if key in latest]:
                contested.update([at, *earlier])
            latest.update(dict.fromkeys(buffers, at))
            if step in ordered:
                earlier += [latest["turn"]] if "turn" in latest else []
                latest["turn"] = at
            needs.append(self._data[at] + earlier)
        return needs, contested

    def _aliases(self) -> set[int]:
        """The steps that may hand other code a value which others read too. A copy would lack their gradients."""
        found: set[int] = set()
        for at, step in enumerate(self._steps):
            if step.ref in self._escaping and not forms.makes_new_tensor(step):
                given = [self._at.get(ref) for ref in differentiated(step)]
                if any(each is None or each in found or self._has_other_reader(each) for each in given):
                    found.add(at)
        return found

    def _has_other_reader(self, at: int) -> bool:
        return len(self._readers[at]) + (self._steps[at].ref in self._kept) > 1

    @functools.cached_property
    def _upstream(self) -> list[int]:
        """For each step, as bits: itself, and those from which it has its operands. A block counts as one step."""
        return self._closure(self._data)

    @functools.cached_property
    def _earlier(self) -> list[int]:
        """The same, with the steps that have their turn before it."""
        return self._upstream if self._needs == self._data else self._closure(self._needs)

    @staticmethod
    def _closure(needs: list[list[int]]) -> list[int]:
        found: list[int] = []
        for at, own in enumerate(needs):
            found.append(functools.reduce(operator.or_, [found[need] for need in own], 1 << at))
        return found

    def run(self) -> list[Step | Block]:
        weighted = [any(forms.weight_places(module) for module in step.modules) for step in self._steps]
        self._find_slices()
        self._seed(lambda at: weighted[at] and (self._keys[at], id(self._steps[at].target)))
        self._seed(lambda at: weighted[at] and (self._keys[at],))
        self._find_wider()
        self._seed(lambda at: not weighted[at] and (self._keys[at], *[self._keys[need] for need in self._data[at]]))
        return list(self._in_order()) if self._blocks else list(self._steps)

    def _classes(self, key: Callable[[int], Hashable]) -> list[list[int]]:
        classes: dict[Hashable, list[int]] = {}
        for at, own in enumerate(self._keys):
            if own is not None and at not in self._taken and self._is_read(at) and (found := key(at)):
                classes.setdefault(found, []).append(at)
        return [members for members in classes.values() if len(members) > 1]

    def _is_read(self, at: int) -> bool:
        return bool(self._readers[at]) or self._steps[at].ref in self._kept

    def _group(self, places: Iterable[int], *, ragged: bool = False) -> Group:
        return Group(tuple(self._steps[at] for at in places), ragged)

    def _seed(self, key: Callable[[int], Hashable]) -> None:
        """Start a block from each set of steps that have one key and do not depend on each other."""
        seeds = [lanes for members in self._classes(key) for lanes in self._independent(members) if len(lanes) > 1]
        for lanes in sorted(seeds, key=lambda lanes: max(self._upstream[at].bit_count() for at in lanes)):
            free = [at for at in lanes if at not in self._taken]
            if len(free) < 2 or forms.is_entry(self._steps[free[0]]):
                continue
            if not self._accept(self._grow(free, draws=True)):
                self._accept(self._grow(free, draws=False))

    def _independent(self, members: list[int]) -> list[list[int]]:
        """Each member goes one level above the highest that it depends on."""
        levels: list[list[int]] = []
        masks: list[int] = []
        for at in members:
            level = next((k + 1 for k in reversed(range(len(masks))) if masks[k] & self._upstream[at]), 0)
            if level == len(levels):
                levels.append([])
                masks.append(0)
            levels[level].append(at)
            masks[level] |= 1 << at
        return levels

    def _grow(self, seed: list[int], *, draws: bool) -> Block | None:
        """Add the groups that read the block's, lane by lane, while no path leads out of the block and back in."""
        groups: list[Group] = []
        columns: set[tuple[Ref, ...]] = set()
        inside, feeding, pending = 0, 0, [tuple(seed)]
        while pending:
            lanes = heapq.heappop(pending)
            group, own = self._group(lanes), _bits(lanes)
            if own & inside or costs.group_gain(group, self._prices) < 0:
                continue
            if not draws and type(group.steps[0].target) is nn.Dropout:
                continue
            outside = {ref for column in group.columns if column not in columns for ref in column if ref in self._at}
            before = functools.reduce(operator.or_, [self._upstream[self._at[ref]] for ref in outside], feeding)
            if before & (inside | own):
                continue
            groups.append(group)
            columns.add(group.refs)
            inside, feeding = inside | own, before
            for following in () if self._is_seen(group) else self._following(lanes):
                heapq.heappush(pending, following)
        return self._block(groups) if groups else None

    def _is_seen(self, group: Group) -> bool:
        """Whether other code may ask for the gradient of a lane. It would lack what the block's own readers add."""
        return any(ref in self._escaping and self._has_other_reader(self._at[ref]) for ref in group.refs)

    def _following(self, lanes: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Steps that are alike, of which each reads the value of one lane in the same way."""
        readers: list[dict[Hashable, list[int]]] = []
        for lane in lanes:
            own: dict[Hashable, list[int]] = {}
            readers.append(own)
            for at in self._readers[lane]:
                if self._keys[at] is not None and at not in self._taken and self._is_read(at):
                    slot = forms.slots_of(self._steps[at]).index(self._steps[lane].ref)
                    own.setdefault((self._keys[at], slot), []).append(at)
        for key in readers[0]:
            yield from zip(*[own.get(key, ()) for own in readers], strict=False)

    def _block(self, groups: list[Group]) -> Block:
        groups = self._without_loose_entries(groups)
        joins = []
        for group in groups:
            for at in () if group.ragged or self._is_seen(group) else self._readers[first := self._at[group.refs[0]]]:
                step = self._steps[at]
                fits = at not in self._taken and self._places[at] == self._places[first] and forms.join_of(step)
                if fits and tuple(step.args[0]) == group.refs:
                    joins.append(Join(step, group))
        block = Block(groups, joins, [])
        inside = {self._at[step.ref] for step in block.steps}
        for step in block.steps:
            if step.ref in self._kept or not inside.issuperset(self._readers[self._at[step.ref]]):
                block.results.append(step.ref)
        block.together = len(block.results) == 1 or self._reach().are_together(block.results)
        return block

    def _without_loose_entries(self, groups: list[Group]) -> list[Group]:
        """A table that is only taken apart to leave the block is better made outside it."""
        read: set[tuple[Ref, ...]] = set()
        kept: list[Group] = []
        for group in reversed(groups):
            readers = [self._steps[at] for at in self._readers[self._at[group.refs[0]]]]
            gives_table = bool({"chunk", "split"} & set(forms.operations_of(group.steps[0].target)))
            loose = group.steps[0].target is tables.entry or (gives_table and any(map(forms.is_entry, readers)))
            if group.refs in read or not loose or group is groups[0]:
                kept.append(group)
                read.update(group.columns)
        return kept[::-1]

    def _find_wider(self) -> None:
        def key(at: int) -> Hashable:
            step = self._steps[at]
            return forms.can_widen(step) and (self._places[at], step.operands, forms.key_of(step, any_width=True))

        for members in self._classes(key):
            group = self._group(members, ragged=True)
            if not group.shares_module:
                self._accept(self._block([group]))

    def _find_slices(self) -> None:
        """Each slice's backward would fill a tensor of the whole size. The views of an unbind cannot be written to."""
        classes: dict[Hashable, dict[int, int]] = {}
        for at, step in enumerate(self._steps):
            if self._places[at] and step.ref not in self._escaping and (found := forms.slice_of(step)):
                classes.setdefault((self._places[at], step.operands, found[0]), {}).setdefault(found[1], at)
        for members in classes.values():
            if len(members) >= costs.LEAST_SLICES and max(members) - min(members) < len(members):
                group = self._group(members[index] for index in sorted(members))
                self._accept(Block([group], [], list(group.refs), slices=True))

    def _accept(self, block: Block | None) -> bool:
        if block is None or not (block.slices or costs.gain(block, self._prices) > 0):
            return False
        places = {self._at[step.ref] for step in block.steps}
        inside, merged = _bits(places), []
        for table, needs in ((self._upstream, self._data), (self._earlier, self._needs)):
            outside = {need for at in places for need in needs[at]} - places
            merged.append((table, functools.reduce(operator.or_, [table[need] for need in outside], 0)))
        if any(before & inside for _, before in merged):
            return False
        for table, before in merged[: 1 if self._earlier is self._upstream else 2]:
            before |= inside
            table[:] = [each | before if each & inside else each for each in table]
        self._taken |= places
        self._blocks.append(block)
        return True

    def _in_order(self) -> Iterator[Step | Block]:
        """Of what is ready, that which came first in the graph goes first."""
        items: dict[int, Step | Block] = dict(enumerate(self._steps))
        leader = list(items)
        for block in self._blocks:
            places = [self._at[step.ref] for step in block.steps]
            for at in places:
                leader[at] = places[0]
                del items[at]
            items[places[0]] = block
        waiting: dict[int, set[int]] = {at: set() for at in items}
        followers: dict[int, set[int]] = {at: set() for at in items}
        for at, needs in enumerate(self._needs):
            for need in needs:
                if leader[need] != leader[at]:
                    waiting[leader[at]].add(leader[need])
                    followers[leader[need]].add(leader[at])
        ready = sorted(at for at, needs in waiting.items() if not needs)
        while ready:
            yield items[at := heapq.heappop(ready)]
            for follower in followers[at]:
                waiting[follower].remove(at)
                if not waiting[follower]:
                    heapq.heappush(ready, follower)


class Fuser:
    """Fuses the steps of one lowered graph."""

    def __init__(self, lowered: Lowered) -> None:
        self._reach = functools.cache(lambda: Reach(lowered))

    def arrange(self, steps: Sequence[Step], place: Place, exported: Collection[Ref]) -> list[Step | Block]:
        """`steps`, with blocks in place of some, in an order in which they can run. `exported` are read after them."""
        last_reads = {ref: at for at, step in enumerate(steps) for ref in step.reads}
        last_reads |= dict.fromkeys(exported, len(steps))
        effects, items, start = list(map(_effect, steps)), list[Step | Block](), 0
        # A step that cannot be fused may have collectives, which all workers must reach in one order.
        ordered = {
            step for step, effect in zip(steps, effects, strict=True) if effect is _Effect.DRAWS or not place(step)
        }
        for stop in [*[at for at, effect in enumerate(effects) if effect is _Effect.ANY], len(steps)]:
            run = steps[start:stop]
            kept = {step.ref for step in run if last_reads.get(step.ref, -1) >= stop}
            items += _Search(run, ordered, place, kept, self._reach).run() if len(run) > 1 else run
            items += steps[stop : stop + 1]
            start = stop + 1
        return items
