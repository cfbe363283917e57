"""The communicator for workers that are ranks: this process is one of them.

Every region, and every backward that the caller starts, begins with a vote. It is read before the first communication,
and tells whether the run is steady. A checked run also ends with one.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphmod.calls import losses
from graphmod.calls.call import Call
from graphmod.calls.guard import GuardFailure
from graphmod.calls.randomness import Seed, next_draw
from graphmod.calls.replicas import Weights
from graphmod.distributed import agreement, packing, votes
from graphmod.distributed.accumulation import Sums
from graphmod.distributed.buffers import BufferRun
from graphmod.distributed.channel import Channel, RankGroup
from graphmod.distributed.checksums import Named
from graphmod.distributed.findings import Findings, RankReport
from graphmod.distributed.gathers import Gathers, Itinerary
from graphmod.distributed.history import History
from graphmod.distributed.messages import Messages
from graphmod.distributed.outputs import Remote
from graphmod.distributed.outside import Outside
from graphmod.distributed.reducer import Reducer, Reduction
from graphmod.distributed.sharded_tensor import whole_of
from graphmod.distributed.state import RankState
from graphmod.distributed.unsharder import Unsharder
from graphmod.distributed.whole import WholeRun
from graphmod.distributed.world import start_all_gather
from graphmod.errors import GraphError, PlanError
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.layout import as_whole
from graphmod.passes.region import Region
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStage, WholeStages
from graphmod.planner.schedule import Collective, Message, Pass, Transfer
from graphmod.runtime import tape
from graphmod.runtime.communicator import Communicator, Payload, Replan
from graphmod.runtime.loop import Loop
from graphmod.sharding.collectives import Abandoned, Diverged, Group
from graphmod.sharding.redistribute import ANYWHERE
from graphmod.sharding.shards import Shards, tap
from graphmod.sharding.transfers import move
from graphmod.tables import leaves, map_type, refill
from graphmod.tracing.specs import TensorSpec

Grads = Sequence[torch.Tensor | None]
_EXACT = 1 << 52  # A vote has room for whole numbers up to this.
Gradients = list[tuple[torch.Tensor, torch.Tensor | None]]


class RankCommunicator(Communicator):
    """`inputs` are the call's tensors that need a gradient, each with the box that collects this rank's part of it."""

    def __init__(
        self,
        call: Call,
        share: RankState,
        given: dict[Ref, Any],
        inputs: list[tuple[torch.Tensor, tape.GradientBox]],
        clock: int,
    ) -> None:
        super().__init__(call)
        self.share, self.inputs, self._given = share, inputs, given
        self.world, self.channel, self.leaves = share.world, Channel(share.world), share.leaves()
        self.gather = self._unsharder = Unsharder(self.channel)
        self._accumulation, self._skip = share.register.accumulation, share.register.accumulation.skip
        self._gathers: dict[Region, tuple[Gathers, Weights]] = {}  # As forward found them.
        self.outside = Outside(clock, share.world.rank)
        self.homes: dict[Ref, int] = {}
        self.known: dict[Ref, Any] = {}  # The specs of values that have a home, alike on all ranks.
        self.originals: dict[Ref, Any] = {}  # In a guarded call, each output with its history.
        self.losses: set[Ref] = set()  # Every rank has each, differentiable through its own terms.
        self.loops: list[Loop] = []
        self.drew = False
        self.between_runs = True  # The next communication of every rank is a vote.
        self._keys: list[Hashable | None] = []  # Of each region that was steady.
        self._key: Hashable = None
        self._findings: Findings | None = None
        self._failure: BaseException | None = None
        self._region: Region
        self._messages: Messages
        self._reduction: Reduction | None = None
        self._buffers: BufferRun | None = None
        self._whole: WholeRun | None = None
        self._history: History | None = None
        self._first_seed = 0

    def home(self, ref: Ref) -> int:
        return self.homes.get(ref, ANYWHERE)

    def specs(self, ref: Ref, value: Any) -> Any:
        return self.known[ref] if ref in self.known else super().specs(ref, value)

    def template(self, value: Any) -> Any:
        return value.specs if isinstance(value, Remote) else value

    def tapped(self, step: Step, value: Any) -> Any:
        if (source := step.operands[0]) in self.homes:
            self.homes[step.ref], self.known[step.ref] = self.homes[source], self.known[source]
        if source in self.share.context.stored:
            value = map_type(torch.Tensor, self._lend_whole, value)
        return tap(value)

    def _lend_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A sliced weight is gathered, and is then one more input of the call."""
        if not self.share.register.sharding(tensor).sliced:
            return self.leaves.lend(tensor)
        whole = whole_of(tensor)
        return tape.collecting(whole, self.outside.box(whole)) if whole.requires_grad else whole

    def run(self, region: Region, values: dict[Ref, Any]) -> dict[Ref, Any]:
        body, streamed, rank, sums = region.body, self.streams(region), self.world.rank, Sums()
        if streamed:
            assert isinstance(body, SplitStages)
            self.share.buffer_updates(body)  # It brings the register up to date.
            reducer = self.share.reducer([region], self.leaves, streamed=True)
            # Pending gradients can join the all-reduces only if no scale is applied afterwards.
            sums = self._sums(reducer, lambda: True, carries=region.layout.partition.microbatches == 1)
            streamed = not sums.carried
        self._region, self._messages = region, Messages(self.channel, region.layout.start)
        instructions = region.wiring.instructions(rank, streamed=streamed)
        if isinstance(body, WholeStages):
            self.share.register.refresh()
            self._whole = WholeRun(body, self.call, self.share, self.leaves, self.outside)
            values = values | self._whole.supplies()
        else:
            self._buffers = BufferRun(self.share.buffer_updates(body), streamed=streamed)
            if (gathers := self.share.gathers(body)).keys:
                self._gathers[region] = gathers, self.leaves.of(body)
        self._follow(region, streamed=streamed, backward=False)
        loop = Loop(region, self.call, values, taped=self.call.conditions.grad, streamed=streamed)
        if streamed:
            self._reduction = self._reduce(reducer, loop.terms, sums, [region])
            instructions = reducer.insert(region, instructions)
            instructions += region.wiring.instructions(rank, streamed=True, backward=True)
        self._begin_region(region, streamed)
        try:
            self.attempt(functools.partial(loop.enter, self))
            with self.world.working_apart():
                loop.run(self, rank, instructions)
            if streamed:
                self.attempt(functools.partial(loop.leave, self))
            outputs = self._end_whole(loop, body) if isinstance(body, WholeStages) else self._end_split(loop, body)
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            loop.release()
            self._whole, self._reduction, self._buffers = None, None, None
        self._keys.append(None if self.channel.checked else self._key)
        self.loops.append(loop)
        self.between_runs = region.layout.stop < len(self.share.context.lowered.steps)
        return outputs

    def release(self) -> None:
        """Keep only what backward needs."""
        self._given, self.originals = {}, {}
        self.outside.release()

    def backward(
        self,
        last: tape.Record,
        reducer: Reducer,
        grads: Grads | None,
        *,
        retain: bool,
        history: History | None = None,
        accumulates: Callable[[], bool] = lambda: False,
    ) -> Gradients:
        """Run backward through all regions. `last` leads from the results, whose gradients are `grads`.

        Returns the gradient of each input, and then of each weight. With a `history`, they can be differentiated.
        Only a backward that `accumulates` in every weight's `grad` can skip its sums.
        """
        sums = self._sums(reducer, accumulates, carries=True)
        own = None if grads is None else self._begin_backward(grads, "an output")
        steady = None not in self._keys and grads is not None and history is None
        self._key, self._history = (*self._keys, own) if steady else None, history
        self._findings = self.share.findings(self._key)
        self.channel.checked = self._findings is None or self._findings.sparse
        self._reduction = self._reduce(reducer, {}, sums, [loop.region for loop in self.loops])
        codes: dict[Hashable, int] = {}
        try:
            self.attempt(functools.partial(self.differentiate, last, retain=True))
            for loop in reversed(self.loops):
                self._region, loop.retain = loop.region, retain
                self._follow(loop.region, streamed=False, backward=True)
                self._messages = Messages(self.channel, loop.region.layout.start)
                self._messages.known = self._findings.codes if self._findings else {}
                instructions = loop.region.wiring.instructions(self.world.rank, streamed=False, backward=True)
                with self.world.working_apart():
                    loop.run(self, self.world.rank, reducer.insert(loop.region, instructions))
                self.attempt(functools.partial(loop.leave, self))
                self._messages.finish()
                codes |= self._messages.sent
            findings = self._conclude("ending backward", lambda: self._report(codes, {}, None))
            self._start_last_buckets()
            return self._gradients(findings, None)
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            self._reduction, self._history = None, None

    def double_backward(self, history: History, reducer: Reducer, grads: Grads) -> Gradients:
        """Run a backward program in reverse. That leaves gradients in the forward graph, for one more backward."""
        self._begin_backward(grads, "a gradient")
        self.channel.checked = True
        history.seed(grads)
        try:
            for loop in self.loops:
                self._region, self._messages = loop.region, Messages(self.channel, loop.region.layout.start)
                if loop.region in self._gathers:
                    self._unsharder.follow(*self._gathers[loop.region], Itinerary({}, {}))
                with self.world.working_apart():
                    history.run(self, loop, self.world.rank)
                self._messages.finish()
            self.attempt(functools.partial(history.finish, self))
        except BaseException as error:
            self._abandon(error)
            raise
        return self.backward(tape.Record([]), reducer, None, retain=True)

    def differentiate(self, record: tape.Record, *, retain: bool) -> None:
        if self._history:
            self._history.differentiate(self, record)
        else:
            record.backward(self, retain=retain)

    def _sums(self, reducer: Reducer, accumulates: Callable[[], bool], *, carries: bool) -> Sums:
        """`no_sync` counts around either pass."""
        weights, skip = (each.tensor for each in reducer.trained), max(self._skip, self._accumulation.skip)
        return self._accumulation.agree(skip, weights, accumulates, carries=carries)

    def _reduce(self, reducer: Reducer, terms: dict[int, torch.Tensor], sums: Sums, regions: list[Region]) -> Reduction:
        gathered = [self._gathers[region][0].keys for region in regions if region in self._gathers]
        return Reduction(reducer, self.channel, terms, self._unsharder, sums, set().union(*gathered))

    def _follow(self, region: Region, *, streamed: bool, backward: bool) -> None:
        if region in self._gathers:
            gathers, weights = self._gathers[region]
            itinerary = self.share.itinerary(region, gathers, streamed=streamed, backward=backward)
            self._unsharder.follow(gathers, weights, itinerary)

    def _begin_backward(self, grads: Grads, of: str) -> int:
        own = votes.digest([grad is not None for grad in grads])
        named = [(f"the gradient of {of}", grad) for grad in grads if grad is not None]
        numbers = self.share.checksums.take(named, now=None in self._keys, weights=False)
        answers = votes.Vote(self.world, f"starting backward from {of}", [own, *numbers]).result()
        try:
            if any(numbers[0] != own for numbers in answers):
                raise PlanError("the ranks are differentiating different outputs of the model.")
            self.share.checksums.compare([numbers[1:] for numbers in answers])
        except PlanError as error:
            raise votes.shared(error) from None
        return own

    def send(self, message: Message, payload: Payload, *, gradient: bool = False) -> None:
        self._messages.put(message, payload, gradient)

    def receive(self, message: Message, *, gradient: bool = False) -> Payload:
        return self._messages.take(message, gradient)

    def transfer(self, worker: int, transfer: Transfer) -> None:
        self._messages.transfer(transfer)

    def collective(self, collective: Collective) -> None:
        assert self._reduction
        self._reduction.start(collective)

    def attempt(self, action: Callable[[], None], during: Pass | None = None) -> None:
        """In a checked run, a rank that has failed skips its passes, and goes through all its communication."""
        talks = during is not None and during.half != "weights"
        stage = self._region.body.stages[during.stage] if during and talks else None
        if during and stage and len(stage.outline.mesh.workers) > 1:
            self._messages.flush()
            early = during.backward and not during.half and self._history is None
            if early and self._reduction and self._reduction.listen((self._region.layout.start, during)):
                self.leaves.arrivals.listener = self._reduction.arrived
        gathers = during and self._region in self._gathers
        if during and stage and gathers:
            self._unsharder.begin_pass(during, stage.outline.mesh.workers)
        try:
            if self._failure is None:
                action()
        except (Exception, GuardFailure, Abandoned, Diverged) as error:
            if votes.is_shared(error) or isinstance(error, dist.DistError) or self._messages.broken:
                raise
            self.channel.open()
            if not self.channel.checked:
                raise
            self._failure = error
        finally:
            self.leaves.arrivals.listener = None
        if stage and gathers:
            self._unsharder.end_pass()
        if stage and stage.has_collectives:
            self.channel.open()
            self.channel.end_pass(stage.outline.mesh.workers, failed=self._failure is not None)
            if (
                during
                and (partition := self._region.wiring.ports[during.stage].partition)
                and 1 < partition.degree < partition.width
            ):
                self.channel.end_pass(partition.group_of(self.world.rank), failed=self._failure is not None)

    def group(self, during: Pass, workers: tuple[int, ...], worker: int) -> Group:
        return RankGroup(self.channel, workers)

    def weights(self, worker: int, microbatch: int) -> Weights:
        assert self._buffers and isinstance(self._region.body, SplitStages)
        return self._buffers.beside(self.leaves.of(self._region.body), microbatch)

    def run_whole(self, stage: WholeStage, operands: list[Any], others: dict[Any, Any], trail: Trail | None) -> Any:
        assert self._whole
        return self._whole.run(stage, operands, others, trail)

    def pack(self, message: Message, value: Any) -> Payload:
        return super().pack(message, value) if message.sender == message.receiver else packing.pack(value)

    def unpack(self, payload: Payload) -> Any:
        return packing.unpack(payload) if isinstance(payload.wrapping, bytes) else super().unpack(payload)

    def _begin_region(self, region: Region, streamed: bool) -> None:
        body, first = region.body, not self.loops
        serial = body.serial if isinstance(body, SplitStages) else 0
        ready = body.steady and not self.call.guarded
        inputs = agreement.describe_inputs(list(self._given.values())) if first else ""
        kind = self.share.kind_of(self.call)
        numbers: list[float] = [
            votes.digest((self.share.digest, kind, inputs, self.share.layout_of(region))),
            serial,
            ready,
            next_draw() % _EXACT if region.groups else 0,
        ]
        if region.groups:
            self.call.seed = Seed(self._seed_of_first_rank)
        if first:
            numbers += self.share.checksums.take(self._named(), now=not ready, weights=True)
        vote = votes.Vote(self.world, "starting a call" if first else "starting a region", numbers)
        self.between_runs, self.channel.checked = False, True
        self.channel.agree = functools.partial(self._agree, vote, region, streamed, kind, inputs)
        if not ready:
            self.channel.open()

    def _agree(self, vote: votes.Vote, region: Region, streamed: bool, kind: str, inputs: str) -> None:
        answers = vote.result()
        digests, serials, ready = zip(*[numbers[:3] for numbers in answers], strict=True)
        self._first_seed = int(answers[0][3])
        self._key = (serials, streamed) if all(serials) else None
        self._findings = self.share.findings(self._key) if len(set(digests)) == 1 else None
        try:
            intents = [] if self._findings else self.world.all_gather_object(self.share.intent(kind, inputs, region))
            if intents:
                agreement.check(intents)
            self.share.checksums.compare([numbers[4:] for numbers in answers])
            if len({intent.layout for intent in intents}) > 1:  # What only one rank has can lead to another proof.
                raise Replan
            agreement.check_settings(intents)
        except (PlanError, Replan) as error:
            raise votes.shared(error) from None
        if self._findings:
            self._messages.known = self._findings.codes
            self.channel.checked = not all(ready) or self._findings.sparse
            return
        for stage in region.body.stages:
            if stage.has_collectives:
                self.world.make_groups(stage.outline.mesh.workers, region.layout.partition.degree)

    def _seed_of_first_rank(self) -> int:
        """The workers of a group must draw the same numbers, however each rank was seeded."""
        self.channel.open()
        return self._first_seed

    def _named(self) -> Named:
        names = self.share.context.names
        named: list[tuple[str, Any]] = [
            (f"input {names[ref]!r}", tensor)
            for ref, value in self._given.items()
            for tensor in leaves(value, torch.Tensor)
        ]
        if isinstance(body := self._region.body, SplitStages):
            named += body.constants
        return named if self.call.factor is None else [*named, ("step's weight or scale", self.call.factor)]

    def _report(self, codes: dict[Hashable, int], results: dict[tuple[Ref, int], Any], loss: Any) -> RankReport:
        outputs = {
            ref: [(tensor.dtype, tensor.requires_grad) for tensor in leaves(value, torch.Tensor)]
            for (ref, _), value in sorted(results.items(), key=lambda pair: pair[0][0].index)
        }
        missing = self._reduction.missing() if self._reduction else []
        inputs = [box.grad is not None for _, box in self.inputs]
        sparse = bool(self._reduction and self._reduction.sparse)
        return RankReport(codes, outputs, loss, self.call.seed.used, missing, inputs, sparse)

    def _close(self, occasion: str, numbers: Sequence[float] = ()) -> list[list[float]]:
        """The vote that ends a checked run. If any rank has failed, all raise its error."""
        failure, self._failure = self._failure, None
        if isinstance(failure, Diverged):
            failure = GraphError("the ranks of one stage did not come to the same collective.")
        self.channel.finish()
        vote = votes.Vote(self.world, occasion, numbers, None if isinstance(failure, Abandoned) else failure)
        del failure  # Its traceback holds the frames of the run.
        return vote.result(self.share.context.steps.__getitem__)

    def _conclude(self, occasion: str, report: Callable[[], RankReport]) -> Findings:
        self.channel.open()
        if self.channel.checked:
            own = report()
            digests = [numbers[0] for numbers in self._close(occasion, [votes.digest(own)])]
            if self._findings is None or self._findings.digests != digests:
                self._findings = Findings.of(digests, self.world.all_gather_object(own))
                self.share.remember(self._key, self._findings)
        assert self._findings
        return self._findings

    def _abandon(self, error: BaseException) -> None:
        self.channel.agree, self._failure = None, None
        self._unsharder.reset()
        if self._reduction:
            self._reduction.discard(wait=votes.is_shared(error))
        for _, box in self.inputs:
            box.take()
        if votes.is_shared(error):
            self.between_runs = True
        else:
            self.channel.interrupt(error)

    def _end_whole(self, loop: Loop, body: WholeStages) -> dict[Ref, Any]:
        whole = self._whole
        assert whole
        self._messages.finish()
        report: list[Any] = []
        self.attempt(lambda: report.append(whole.report(loop.results)))
        self.drew |= any(numbers[0] for numbers in self._close("ending a region", [any(whole.drew)]))
        try:
            specs = whole.conclude(self.world.all_gather_object(report[0]), self.channel)
        except GraphError as error:
            raise votes.shared(error) from None
        self.homes.update({ref: body.makers[ref] for ref in body.outputs})
        self.known.update(specs)
        self.originals.update({ref: value for (ref, _), value in loop.originals.items()})
        return {ref: loop.results.get((ref, 0), Remote(specs[ref])) for ref in body.outputs}

    def _end_split(self, loop: Loop, body: SplitStages) -> dict[Ref, Any]:
        layout = loop.region.layout
        self._messages.finish()
        findings = self._conclude(
            "ending a region", lambda: self._report(self._messages.sent, loop.results, loop.loss_kind)
        )
        self.drew |= findings.drew
        if self._reduction:
            self._start_last_buckets()
        assert self._buffers
        self._buffers.commit(self.channel)
        specs = {ref: _as_found(layout.specs[ref], findings.outputs.get(ref)) for ref in body.outputs}
        outputs = self._placed(loop.region, loop.outputs(loop.results, specs), specs)
        if loop.originals:
            self.originals.update(self._placed(loop.region, loop.outputs(loop.originals, specs), specs))
        if layout.loss:
            spec = layout.specs[layout.loss.ref]
            dtype, length, differentiable = findings.loss or (spec.dtype, 1, spec.requires_grad)
            outputs[layout.loss.ref], scale = self._sum_loss(loop, dtype, length, differentiable)
            self.losses.add(layout.loss.ref)
            self.homes.pop(layout.loss.ref, None)
            if self._reduction and differentiable:
                gradients = self._gradients(
                    findings, None if scale is None or (scale.is_cpu and scale.item() == 1) else scale
                )
                tape.accumulate(gradients[len(self.inputs) :], gradients[: len(self.inputs)])
                self.streamed = True
            elif self._reduction:
                self._reduction.discard(wait=True)
        return outputs

    def _placed(self, region: Region, outputs: dict[Ref, Any], specs: dict[Ref, Any]) -> dict[Ref, Any]:
        """A value with one shard is a whole one, which has a home."""
        for ref in outputs if region.layout.alone else ():
            self.homes[ref], self.known[ref] = region.layout.partitions[ref].workers[0], as_whole(specs[ref])
            if self.homes[ref] == self.world.rank:
                outputs[ref] = map_type(Shards, lambda shards: shards.pieces[0], outputs[ref])
            else:
                outputs[ref] = Remote(self.known[ref])
        return outputs

    def _sum_loss(self, loop: Loop, dtype: torch.dtype, length: int, differentiable: bool) -> Any:
        """Each rank's terms go with a bucket of gradients, or else through one all-gather."""
        world = self.world
        if self._reduction and (sums := self._reduction.loss(losses.wide(dtype))) is not None:
            return losses.total_of(sums[:length], dtype)
        terms = [loop.terms[shard] for shard in sorted(loop.terms)]
        own = losses.add(terms) if terms else torch.zeros(length, dtype=losses.wide(dtype), device=world.device)
        gathered, work = start_all_gather(own.detach(), self.channel.data_group(world.ranks), world.size)
        work.wait()
        if differentiable and not loop.streamed:
            gathered[world.rank] = own if own.requires_grad else tape.collecting(own, tape.GradientBox())
        return losses.total_of(gathered.sum(0), dtype)

    def _start_last_buckets(self) -> None:
        assert self._reduction
        for collective in self._reduction.reducer.last():
            self._reduction.start(collective)

    def _gradients(self, findings: Findings, scale: torch.Tensor | None) -> Gradients:
        """Of the inputs, each through an all-reduce, and then of the weights."""
        assert self._reduction
        world, gradients = self.world, Gradients()
        for (tensor, box), anywhere in zip(self.inputs, findings.inputs, strict=True):
            total = None
            if anywhere:
                total = torch.zeros(tensor.shape, dtype=tensor.dtype, device=world.device)
                if (grad := box.take()) is not None:
                    total += move(grad, world.device)
                dist.all_reduce(total, group=self.channel.data_group(world.ranks))
                total = move(total if scale is None else total.mul_(scale), tensor.device)
            gradients.append((tensor, total))
        sparse = world.all_gather_object(self._reduction.sparse) if findings.sparse else []
        weights = self._reduction.results(findings.missing, sparse, scale)
        return gradients + weights


def _as_found(specs: Any, kinds: list[tuple[torch.dtype, bool]] | None) -> Any:
    if kinds is None:
        return specs
    pairs = zip(leaves(specs, TensorSpec), kinds, strict=True)
    return refill(
        specs, [dataclasses.replace(spec, dtype=dtype, requires_grad=grad) for spec, (dtype, grad) in pairs], TensorSpec
    )
