"""From a module and an example to the numbers that the planner works on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from graphmod.calls.owners import own_tensors
from graphmod.costs.groups import Divider
from graphmod.costs.jobs import make_job
from graphmod.costs.optimizers import appetite
from graphmod.costs.parcels import Parcels
from graphmod.costs.prices import Estimates
from graphmod.costs.survey import Survey
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.parallel.examples import Arguments, bind_example, likely_targets
from graphmod.parallel.options import Options
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job
from graphmod.runtime.binding import Mode, Request
from graphmod.runtime.executor import Executor
from graphmod.tables import map_type


def _needing_grad(tensor: torch.Tensor) -> torch.Tensor:
    differentiable = (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference()
    return tensor.detach().requires_grad_() if differentiable else tensor


@contextlib.contextmanager
def _in_training(graph: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in graph.modules()]
    try:
        for module, _ in modes:
            module.training = True
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Costing:
    """`bound` is None if no shape is known, and `made_up` says that the size of the batch is not."""

    def __init__(self, graph: nn.Module, example: Any, options: Options, cluster: Cluster, prices: Estimates) -> None:
        self._graph, self._options, self._cluster, self._prices = graph, options, cluster, prices
        self._executor = Executor(graph)
        self.bound = bind_example(self._executor, example, options.example_kwargs or {}, len(cluster.devices))
        self.made_up = example is None and not options.example_kwargs
        self._alike: dict[Any, Any] = {}
        self._surveyed = survey = self._with_loss()
        self.parcels = Parcels(graph, self._closed(survey))
        needs = None if options.optimizer is None else appetite(options.optimizer, cluster.hardware.kind)
        self.job: Job = make_job(survey, self.parcels, cluster, prices, needs)

    def divider(self, cluster: Cluster) -> Divider | None:
        """What makes the jobs of groups, if shapes are known. This `cluster` has the speeds that were measured."""
        modes = (self.job.training, self._options.cast_to(self._surveyed.device.type))
        return Divider(self._graph, self._surveyed, self.parcels, self.job, cluster, modes) if self.bound else None

    def _survey(self, bound: Arguments | None, target: Any = None) -> Survey:
        declared, loss = self._executor.declared, None if target is None else self._options.loss
        args, kwargs = bound or ((None,) * len(declared or [None]), {})
        names = [entry.name for entry in declared] if declared else ["input"] * len(args)
        arguments = [*zip(names, args, strict=True), *kwargs.items(), *[("target", target)] * (loss is not None)]
        request = Request(self._graph, arguments, len(args), declared, Mode(loss=loss, output=False, step=True), False)
        device, training = torch.device(self._cluster.devices[0]), self._options.optimizer is not None
        workers, autocast = len(self._cluster.devices), self._options.cast_to(device.type)
        survey = Survey(request, device, workers, self._prices.sizes, self._alike, grad=training, autocast=autocast)
        survey.follow([value for _, value in arguments] if bound else None)
        return survey

    def _with_loss(self) -> Survey:
        """The loss can take more memory than the model, so it is counted even if its target has to be guessed."""
        plain = self._survey(self.bound, self._options.example_target)
        if self._options.loss is None or self._options.example_target is not None or not self.bound:
            return plain
        output = map_type(Ref, plain.specs.__getitem__, plain.lowered.outputs[0])
        for target in likely_targets(output, self._options.loss):
            with contextlib.suppress(TypeError, ValueError, LookupError):  # A loss that is a graph checks its inputs.
                survey = self._survey(self.bound, target)
                if all(each.traces for ref, each in survey.findings.items() if ref in survey.borrowed):
                    return survey
        return plain

    def _closed(self, survey: Survey) -> list[Step]:
        """The steps whose modules must have one owner, because they may run on the weights as they are."""
        steps = [step for step in survey.lowered.steps if step.kind is Kind.CALL]
        steps = [step for step in steps if sum(bool(own_tensors(e)) for m in step.modules for e in m.modules()) > 1]
        looks = [survey]
        if self._options.optimizer is not None and self.bound and not all(map(Step.is_standard, steps)):
            # In `train()`, and with gradients for the inputs, a node may have to run whole that the example splits.
            with _in_training(self._graph):
                looks.append(self._survey(map_type(torch.Tensor, _needing_grad, self.bound)))
        whole = {look.lowered.names[ref] for look in looks for ref, each in look.findings.items() if each.reason}
        unseen = {step for step in steps if not survey.findings[step.ref].traces and not step.is_standard()}
        return [step for step in steps if step.pin or step.origin.name in whole or step in unseen]
