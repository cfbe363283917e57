"""Comparing a model with plain PyTorch on the CPU, tensor by tensor."""

import copy
import dataclasses

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import graphmod as gm
from graphmod.planner import deadlock


class Function(nn.Module):
    """A user's own module around a function, whose first argument is the module if it has layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.takes_self = function, bool(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs) if self.takes_self else self.function(*args, **kwargs)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False, equal_nan=True)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


def assert_same_state(model, reference, tolerance=1e-9):
    assert_close(gradients(model), gradients(reference), tolerance)
    assert_close(dict(model.state_dict()), dict(reference.state_dict()), tolerance)


def _differentiable(leaf):
    if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
        return leaf.detach().clone().requires_grad_()
    return leaf


def forward_backward(module, args, kwargs):
    """The output and the inputs' gradients, for a gradient of the output that is the same at every call."""
    args, kwargs = tree_map(_differentiable, (args, kwargs))
    output = module(*args, **kwargs)
    roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(root.shape, dtype=root.dtype, generator=generator).to(root.device) for root in roots]
    if roots:
        torch.autograd.backward(roots, grads)
    return output, [tensor.grad for tensor in tensors_in((args, kwargs))]


def assert_same_call(model, reference, *args, tolerance=1e-9, **kwargs):
    """One more forward and backward gives the same outputs, input gradients, parameter gradients and buffers."""
    assert_close(forward_backward(model, args, kwargs), forward_backward(reference, args, kwargs), tolerance)
    assert_same_state(model, reference, tolerance)


def parallel_pair(module, devices, *example, **options):
    """The module under the data strategy, and a copy of it that stays on the CPU."""
    reference = copy.deepcopy(module)
    return gm.parallelize(module, example or None, devices=devices, strategy="data", **options), reference


def seated(module, devices, seats, microbatches=1, example=None, compile=False, changes=None, replay=False, **options):
    """The module under a hand-made plan. `seats` gives each node's `workers`, or a dict of its `NodePlan`'s fields.

    It is a list that is gone through again and again, or a dict by name in which `...` stands for all others.
    `changes` are further fields of the plan.
    """
    plan = gm.plan(module, example, devices=devices, strategy="data", costs="estimate", **options)
    nodes = []
    for place, node in enumerate(plan.nodes):
        seat = seats.get(node.name, seats.get(...)) if isinstance(seats, dict) else seats[place % len(seats)]
        fields = {"span": None, "sharding": None} | (seat if isinstance(seat, dict) else {"workers": seat})
        nodes.append(dataclasses.replace(node, **fields))
    homes = {node.name: plan.devices[node.workers[0]] for node in nodes}
    owners = tuple(
        (path, next((home for name, home in homes.items() if f"{path}.".startswith(f"{name}.")), device))
        for path, device in plan.owners
    )
    plan = dataclasses.replace(plan, strategy="mixed", nodes=tuple(nodes), owners=owners, microbatches=microbatches)
    return gm.parallelize(
        module, example, plan=dataclasses.replace(plan, **changes or {}), compile=compile, replay=replay
    )


def latest_regions(model):
    latest = model._own_executor().latest
    return latest.regions if latest else []


def assert_cannot_deadlock(model):
    """Check the program of the latest call, with the instructions of every worker. Returns what each communicates."""
    parts = model._own_executor().latest.parts()
    operations = deadlock.operations((region.wiring.outlines if region else (), own) for region, own in parts)
    deadlock.check(operations)
    return operations


def latest_placements(model):
    """For each step of the latest call of a model, table or graph: on how many shards it ran, and else why."""
    found = {}
    for layout in [region.layout for region in latest_regions(model)]:
        found |= {step.origin.name: len(each.partition.sizes) for step, each in layout.split if each and each.splits}
        if layout.refused:
            found[layout.refused.decision.step.origin.name] = layout.refused.decision.reason
    return found


def assert_wholly_split(model, shards):
    placements = latest_placements(model)
    assert placements and set(placements.values()) == {shards}, placements


def assert_ran_whole(model, because=""):
    reasons = [reason for reason in latest_placements(model).values() if isinstance(reason, str)]
    assert any(because in reason for reason in reasons), latest_placements(model)


def three_inputs(devices):
    """The graph of the README, and the same model in plain PyTorch on copies of its weights."""
    a, b, c = gm.Input(20, name="a"), gm.Input(10, name="b"), gm.Input(10, name="c")
    branches = gm.ParallelTable(nn.Sequential(nn.Linear(20, 10), nn.Linear(10, 10)), nn.Identity(), nn.Identity())
    trunk = [a, b, c] >> (gm.DataParallelTable(branches, devices=devices) if devices else branches)
    left = trunk >> gm.NarrowTable(0, 2) >> gm.JoinTable(1) >> nn.Linear(20, 5)
    right = trunk >> gm.NarrowTable(1, 2) >> gm.JoinTable(1) >> nn.Linear(20, 5)
    gm.name_nodes(locals())
    graph = gm.Graph([a, b, c], [left, right] >> gm.JoinTable(1))

    def by_hand(self, a, b, c):
        return torch.cat([self.left(torch.cat([self.first(a), b], 1)), self.right(torch.cat([b, c], 1))], 1)

    layers = {"first": next(branches.children()), "left": graph.left, "right": graph.right}
    return graph, Function(by_hand, **copy.deepcopy(layers))
