"""Every strategy that a rule offers, against the plain operator."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from graphmod.calls.grouped import Lane, write_local
from graphmod.ir.labels import Origin
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.runtime.mailbox import Mailbox, ThreadGroup
from graphmod.sharding.dataflow import Dataflow, Member
from graphmod.sharding.division import local_steps
from graphmod.sharding.placements import Shard, merged
from graphmod.sharding.runs import reshaped
from graphmod.tables import leaves, map_type
from graphmod.tracing.specs import spec_of
from tests.support import assert_close
from tests.sweeps import LONG

CPU = torch.device("cpu")
attend = F.scaled_dot_product_attention


def indices(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def ignoring(high, *shape):
    return indices(high, *shape).where(indices(4, *shape).flip(0) > 0, -100)


def in_place(x, y):
    z = x * 2
    z += y
    z[0] = 1
    return F.relu(z.masked_fill_(y > 1, 0.5), inplace=True)


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


# A shape stands for random numbers. The last entry is the number of dimensions along which its last call can be cut.
CASES = {
    "broadcast": (lambda x, y, z: torch.where(x > 0, x * y, z), (4, 6), (6,), (4, 1), 2),
    "sizes that are read": (lambda x: x.view(x.shape[0], -1) / x.size(-1), (4, 3, 6), 2),
    "like": (lambda x, y: torch.zeros_like(x) + x.new_ones(x.shape[1]) + y.view_as(x).type_as(x), (4, 6), (24,), 2),
    "in place": (in_place, (4, 6), (4, 6), 2),
    "no_grad": (without_gradient, (4, 6), 2),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j), (4, 6, 2), 2),
    "reshape": (lambda x: x.unflatten(1, (3, 4)).transpose(0, 1).reshape(6, 2, 4)[None].squeeze(0), (4, 12), 3),
    "permute": (lambda x: x.permute(2, 0, 1).movedim(0, 1).mT.flatten(1).T, (3, 4, 6), 2),
    "expand": (lambda x: x[:, None].expand(-1, 4, -1), (3, 6), 3),
    "repeat": (lambda x: x.repeat(2, 1, 2), (4, 3), 1),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 0).repeat_interleave(2, dim=1), (1, 4), 2),
    "chunk": (lambda x: x.chunk(3, -1), (4, 18), 2),
    "split": (lambda x: x.split([8, 4]), (12, 4), 2),
    "narrow": (lambda x: x.narrow(1, -9, 8), (4, 10), 2),
    "slices": (lambda x: x[1:, None, ..., :-1], (8, 3, 9), 3),
    "steps and integers": (lambda x: x[::2, 1, :99], (8, 3, 6), 1),
    "table": (lambda x, i: x[i], (5, 6), indices(5, 4, 3), 3),
    "advanced": (lambda x, i: x[:, i], (5, 6), indices(5, 4), 0),
    "unbind": (lambda x: x.select(1, 0).unbind(-1), (4, 3, 6, 3), 2),
    "cat": (lambda x, y: torch.cat([x, y[:, :0], y], 1), (4, 3), (4, 6), 1),
    "stack": (lambda x, y: torch.stack([x, y], -2), (4, 6), (4, 6), 2),
    "sum": (lambda x: x.sum((0, -1)), (4, 3, 6), 3),
    "mean": (lambda x: x.mean(1, keepdim=True), (4, 7), 2),
    "max": (lambda x: torch.max(x, -x).max(1), (4, 6), 1),
    "norms": (lambda x: x.norm(2, 0).var(dim=0), (3, 4, 6), 1),
    "along": (lambda x: F.normalize(x.softmax(-1).cumsum(0), dim=1).topk(2), (4, 3, 6), 2),
    "log_softmax": (lambda x: x.log_softmax(1), (4, 7, 3), 3),
    "gather": (lambda x, i: x.gather(1, i), (4, 6, 5), indices(6, 4, 3, 3), 1),
    "layer_norm": (lambda x, w: F.layer_norm(F.rms_norm(x, (6,), w[0]), (3, 6), w), (4, 3, 6), (3, 6), 1),
    "pad": (lambda x: F.pad(x.tril(), (1, 2)), (4, 6, 6), 2),
    "linear": (F.linear, (3, 4, 6), (7, 6), (7,), 4),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=3), (7,), (4, 6), (6, 7), 3),
    "matmul": (torch.matmul, (3, 1, 4, 6), (5, 6, 7), 5),
    "one tensor twice": (lambda x: torch.matmul(x, x), (3, 6, 6), 1),
    "einsum": (lambda x, y: torch.einsum("...ik,jk->j...i", x, y), (3, 4, 6), (5, 6), 4),
    "convolution": (lambda x, w, b: F.conv1d(x, w, b, padding=1), (3, 4, 6), (5, 4, 3), (5,), 3),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=4), indices(7, 3, 8), (7, 6), 4),
    "attention": (attend, (3, 4, 6, 5), (3, 4, 7, 5), (3, 4, 7, 3), (4, 1, 7), 3),
    "causal attention": (lambda q, k: attend(q, k, k + 1, is_causal=True, scale=2.0), (1, 3, 6, 5), (1, 3, 7, 5), 2),
    "grouped attention": (lambda q, k: attend(q, k, -k, enable_gqa=True), (1, 12, 4, 5), (1, 3, 4, 5), 2),
    "cross_entropy": (F.cross_entropy, (6, 7), ignoring(7, 6), 2),
    "smoothed": (lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), (3, 7, 4), ignoring(7, 3, 4), 3),
    "weighted": (
        lambda x, t, w: F.cross_entropy(x, t, w, label_smoothing=0.2),
        *[(6, 7), ignoring(7, 6), torch.linspace(1, 2, 7).double(), 2],
    ),
    "impossible classes": (
        lambda x, t: F.cross_entropy(F.pad(x, (0, 6), value=-torch.inf), t, reduction="sum"),
        *[(4, 3), indices(3, 4), 2],
    ),
    "unreduced": (lambda x, t: F.cross_entropy(x, t, reduction="none"), (3, 7, 4), ignoring(7, 3, 4), 3),
    "probabilities": (lambda x, t: F.cross_entropy(x, t.softmax(1)), (3, 7, 4), (3, 7, 4), 2),
    "nll_loss": (F.nll_loss, (6, 7), ignoring(7, 6), 2),
    "mse_loss": (F.mse_loss, (4, 6), (4, 6), 2),
    "unreduced l1_loss": (lambda x, y: F.l1_loss(x, y, reduction="none"), (4, 6), (4, 6), 2),
    "kl_div": (lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True), (4, 6), (4, 6), 2),
    "pos_weight": (
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach()),
        *[(4, 6), (4, 6), (6,), 2],
    ),
}


class Known(Composite):
    standard = True

    def __init__(self, function):
        self.function = function


class OnTheCpu(Lane):
    device = CPU


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


def differentiated(results, given):
    generator, results = torch.Generator().manual_seed(1), [each for each in results if each.requires_grad]
    grads = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in results]
    return torch.autograd.grad(results, [each for each in given if each.requires_grad], grads, allow_unused=True)


def on_a_group(threads, local, given, degree):
    mailbox = Mailbox()

    def work(place):
        try:
            group = ThreadGroup(mailbox, None, tuple(range(degree)), place)
            return write_local(local, place).plain(OnTheCpu(), group, *given)
        except BaseException:
            mailbox.fail()
            raise

    return list(threads.map(work, range(degree)))


def cuts(dim, size, degree, draw):
    yield Shard.even(dim, size, degree)
    yield Shard(dim, merged((draw.randrange(degree), 1) for _ in range(size)))
    if size % 3 == 0:
        yield Shard(dim, merged(Shard.even(dim, size // 3, degree).runs * 3))


@pytest.mark.parametrize("degree", [2, 3] if LONG else [2])
@pytest.mark.parametrize("name", CASES)
def test_every_strategy_computes_what_the_plain_operator_does(threads, name, degree):
    torch.manual_seed(0)
    (function, *given, ways), draw = CASES[name], random.Random(name)
    given = [torch.randn(x, dtype=torch.float64, requires_grad=True) if type(x) is tuple else x for x in given]
    expected = leaves(function(*given), torch.Tensor)
    grads, refs = differentiated(expected, given), tuple(map(Ref, range(len(given))))
    step = Step(Ref(99), Kind.CALL, Known(function), refs, {}, Origin(name))
    member = Member(step, dict(zip(refs, map(spec_of, given), strict=True)), map_type(torch.Tensor, spec_of, expected))
    flow = Dataflow([member], (), CPU, (True, None))
    tried = set()
    assert not flow.parts[step][0].is_call
    for node in flow.nodes:
        for position, value in enumerate(node.values):
            for shard in [x for dim, size in enumerate(value.slot.shape) for x in cuts(dim, size, degree, draw)]:
                strategy = node.follow(position, shard, degree)
                if strategy is None or (node, strategy.placements) in tried:
                    continue
                tried.add((node, strategy.placements))
                node.strategy = strategy  # Earlier nodes keep their last, so that values pass from one cut to another.
                for each in flow.made[step.ref]:
                    each.exported = True
                results = on_a_group(threads, local_steps(flow, lambda weight: None)[step.ref], given, degree)
                assert_close(results, [expected] * degree)
                assert_close(differentiated(draw.choice(results), given), grads)
    last = {tuple(getattr(each, "dim", None) for each in own) for node, own in tried if node is flow.nodes[-1]}
    assert len({tuple(dims) for dims in last}) >= ways if ways else not last


def test_a_reshaped_shard_has_the_same_elements():
    draw, found = random.Random(0), 0
    shapes = [(24,), (2, 12), (12, 2), (3, 8), (4, 6), (2, 3, 4), (2, 2, 6), (1, 6, 1, 4), (2, 2, 3, 2)]
    for _ in range(1500):
        old, new = draw.choice(shapes), draw.choice(shapes)
        dim, unit = draw.randrange(len(old)), draw.choice([1, 2, 3, 4])
        period = [draw.randrange(2) for _ in range(draw.randint(2, 4))]
        shard = Shard(dim, merged((period[index // unit % len(period)], 1) for index in range(old[dim])))
        if len({part for part, _ in shard.runs}) == 2 and (other := reshaped(shard, old, new)):
            found += 1
            for a, b in zip(
                shard.split(torch.arange(24).view(old)), other.split(torch.arange(24).view(new)), strict=True
            ):
                assert a.flatten().tolist() == b.flatten().tolist()
    assert found > 200
