"""Workers as ranks: this process is one of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.devices import CPU
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.ranks.ledger import Ledger
from graphmod.ranks.register import Register
from graphmod.ranks.session import Session
from graphmod.ranks.spread import Remote
from graphmod.ranks.whole import WholeRun
from graphmod.runtime.call import Call
from graphmod.runtime.flows.routes import ANYWHERE
from graphmod.runtime.flows.venue import Aid, Job, Venue
from graphmod.runtime.flows.whole import WholeFlow
from graphmod.runtime.whole import tap


class RankVenue(Venue):
    """`greet` makes the call's first roll call, which also carries the digest of its first flow."""

    post: Session

    def __init__(
        self, call: Call, devices: tuple[torch.device, ...], session: Session, register: Register, ledger: Ledger
    ) -> None:
        super().__init__(call, devices, session, register.world.device)
        self.register, self.ledger, self.rank = register, ledger, register.world.rank
        self.homes: dict[Ref, int] = {}
        self.known: dict[Ref, Any] = {}  # The forms of values that have a home, alike on all ranks.
        self.sums: dict[Ref, bool] = {}  # Losses that each rank has added up, and whether they need a gradient.
        self.greet: Callable[[int], list[int]] | None = None
        self.drew = False
        self._whole: WholeRun | None = None

    def home(self, ref: Ref) -> int:
        return self.homes.get(ref, ANYWHERE)

    def forms(self, ref: Ref, value: Any) -> Any:
        return self.known[ref] if ref in self.known else super().forms(ref, value)

    def template(self, value: Any) -> Any:
        return value.forms if isinstance(value, Remote) else value

    def tapped(self, step: Step, value: Any) -> Any:
        if (source := step.operands[0]) in self.homes:
            self.homes[step.ref], self.known[step.ref] = self.homes[source], self.known[source]
        return tap(value)

    def agrees(self, digest: int) -> bool:
        greet, self.greet = self.greet, None
        return len(set(greet(digest) if greet else self.post.roll_call("starting a flow", digest))) == 1

    def seal(self) -> None:
        self.ledger.sums.sealed = True

    def begin(
        self, operands: dict[Ref, Any], weights: dict[int, list[torch.Tensor]], *, streamed: bool
    ) -> dict[Ref, Any]:
        self.ledger.stream(streamed)
        return operands

    def lend(self, worker: int, originals: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.ledger.lend(originals)

    def perform(self, job: Job) -> dict[Any, Any]:
        token, sums = self.port.token, self.ledger.sums
        try:
            with self.post.together():
                job.prepare()
                if self.rank in job.workers:
                    job.work(self.rank)
                report, account = job.report(), sums.flush() if self.ledger.streamed else None
            answers = self.post.roll_call("ending a flow", (report, self.seed.uses > 0, account))
        except BaseException:
            self.port.token = token
            self.ledger.stream(False)
            raise
        self.drew |= any(drew for _, drew, _ in answers)
        sums.accounts = [account for _, _, account in answers] if self.ledger.streamed else None
        return {key: value for report, _, _ in answers for key, value in report.items()}

    def commit(self, updates: Sequence[tuple[torch.Tensor, int, torch.Tensor | None]]) -> None:
        """Even ranks that made the update take the first one's, which differs under `per_shard_statistics`."""
        if not updates:
            return
        own = {
            place: copy.detach().to(CPU)
            for place, (_, rank, copy) in enumerate(updates)
            if rank == self.rank and copy is not None
        }
        values = {
            place: value for each in self.post.roll_call("updating buffers", own) for place, value in each.items()
        }
        for place, value in values.items():
            if self.register.is_whole_at(buffer := updates[place][0], self.rank):
                buffer.data.copy_(value)

    def summed(self, ref: Ref, loss: torch.Tensor, differentiable: bool, scale: float | None) -> torch.Tensor:
        self.sums[ref] = differentiable
        self.ledger.sums.scale = scale or 1.0
        return loss

    def run_whole(self, flow: WholeFlow, values: dict[Ref, Any]) -> dict[Ref, Any]:
        self.ledger.stream(False)
        self._whole = run = WholeRun(self, self.register, self.ledger, flow, values)
        uses = self.seed.uses
        try:
            reports = self.perform(Job(flow.workers, run.prepare, run.work, lambda: self._report(run, uses)))
        finally:
            self._whole = None
        forms = run.conclude(reports)
        self.homes.update({ref: flow.makers[ref] for ref in flow.outputs})
        self.known.update(forms)
        return {ref: run.held[ref] if flow.makers[ref] == self.rank else Remote(forms[ref]) for ref in flow.outputs}

    def _report(self, run: WholeRun, uses: int) -> dict[Any, Any]:
        self.seed.uses = uses + any(run.drew)  # Every whole step is seeded, whether it draws or not.
        return run.report()

    def surroundings(self, step: Step, worker: int, stored: list[torch.Tensor], modes: bool) -> tuple[Aid, list[Any]]:
        assert self._whole
        return self._whole.surroundings(step, stored, modes)
