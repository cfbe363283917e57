"""Weights on meshes of several axes: sliced within groups, sharded among peers, and replicated across the rest."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import graphmod as gm
from graphmod.distributed.initial import materialise
from graphmod.distributed.placing import place_weights
from graphmod.distributed.sharded_tensor import whole_of
from graphmod.distributed.world import current_world
from graphmod.planner.plan import WeightSlices
from graphmod.pretrained.stored import Stored
from graphmod.sharding.holdings import Sharding
from graphmod.sharding.placements import Shard
from tests.ranks import traffic
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.ranks.test_placing import assert_shares
from tests.recipes import HABITS
from tests.scheduled import assert_same_call, assert_same_step, place
from tests.support import Function, assert_cannot_deadlock, assert_close, latest_placements
from tests.sweeps import LONG

pytestmark = pytest.mark.usefixtures("float64")

ALL = (0, 1, 2, 3)
FUSED = ((0, 2), (1, 1)) * 3
SLICES = (
    WeightSlices("0.weight", 0, ((0, 3), (1, 4))),
    WeightSlices("1.weight", 0, FUSED),
    WeightSlices("1.bias", 0, FUSED),
    WeightSlices("3.weight", 1, ((1, 2), (0, 4), (1, 3))),
)
LAYOUTS = [
    {
        "0.weight": Sharding.of(ALL, 0, 2),
        "1.weight": Sharding.of(ALL, 0, 2, Shard(0, FUSED), 2),
        "1.bias": Sharding.of(ALL, None, None, Shard(0, ((0, 4), (2, 5))), 4),
        "3.weight": Sharding.of(ALL, 0, 2, Shard(1, ((1, 2), (0, 4), (1, 3))), 2),
    },
    {
        "0.weight": Sharding.of(ALL, None, None, Shard(1, ((0, 1), (1, 1)) * 2 + ((0, 1),)), 2),
        "1.weight": Sharding.of((2, 3), None, None, Shard(1, ((1, 5),)), 2),
        "3.weight": Sharding.of(ALL, 1, 2),
    },
]


def declare(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5), nn.Linear(5, 7, bias=False))
    net[4].weight = net[0].weight
    return net


def batch(rows=8):
    return torch.randint(7, (rows,)), torch.randint(7, (rows,))


def test_ranks_get_their_shares_from_rank_zero_from_other_layouts_from_meta_and_from_files(tmp_path):
    def check():
        world, net, whole = current_world(), declare(dist.get_rank()), declare().state_dict()
        for wanted in [*LAYOUTS, *LAYOUTS]:
            assert_shares(place_weights(net, wanted, world), whole, wanted)
            assert_close(gm.gather_state_dict(net), whole, 0)
            assert_close(whole_of(dict(copy.deepcopy(net).state_dict())), dict(whole), 0)
        for wanted in LAYOUTS:
            place_weights(net, wanted, world)
            gm.save_weights(tmp_path, net)
            assert all(each.equal(whole[key]) for key, each in load_file(tmp_path / "model.safetensors").items())
            with torch.device("meta"):
                blanks = [declare(), declare(), declare()]
            assert_shares(place_weights(blanks[0], wanted, world, Stored(blanks[0], tmp_path)), whole, wanted)
            torch.manual_seed(1)
            materialise(blanks[1])
            torch.manual_seed(1)
            assert_shares(place_weights(blanks[2], wanted, world), blanks[1].state_dict(), wanted)

    on_ranks(4, check)


def test_a_checkpoint_goes_from_each_layout_to_the_next_with_its_optimizer(tmp_path):
    def train(net, optimizer, step):
        torch.manual_seed(step)
        for each in net.parameters():
            each.grad = torch.zeros_like(each).copy_(torch.randn(each.shape))
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()

    def check():
        theirs = torch.optim.AdamW((twin := declare()).parameters())
        for step, wanted in enumerate([*LAYOUTS, LAYOUTS[0], {}]):
            place_weights(net := declare(step), wanted, current_world())
            ours = torch.optim.AdamW(net.parameters(), fused=bool(step % 2))
            if step:
                gm.load_checkpoint(tmp_path / "run", net, ours)
            train(net, ours, step)
            train(twin, theirs, step)
            assert_same_share(None, twin, within=net)
            gm.save_checkpoint(tmp_path / "run", net, ours)

    on_ranks(4, check)


GATHERED = {"workers": ALL, "sharding": "gathered"}
# The seats, whether groups slice, and the parts and copies that the tied weight then has.
PLANS = {
    "hybrid": ([GATHERED | {"shards": 2}], False, (2, 2)),
    "tied to a replicated layer": ([ALL] * 4 + [GATHERED], False, (4, 1)),
    "two sharded stages": ([GATHERED | {"workers": (0, 1)}] * 2 + [GATHERED | {"workers": (2, 3)}] * 3, False, (2, 2)),
    "groups": ([ALL], True, (2, 2)),
    "sharded groups": ([GATHERED], True, (4, 1)),
    "two stages of a group": ([(0, 1)] * 2 + [(2, 3)] * 3, True, (2, 2)),
    "groups that overlap": ([(0, 1)] * 2 + [(1, 2)] * 3, True, (1, 3)),
}


@pytest.mark.parametrize("name", PLANS if LONG else ["two sharded stages", "sharded groups", "two stages of a group"])
def test_training_gives_one_devices_result(name):
    seats, sliced, expected = PLANS[name]

    def check():
        changes = {"degree": 2, "parallelism": "tensor", "slices": SLICES} if sliced else {}
        model, twin = place("auto", net := declare(), seats, 2, changes=changes, loss=nn.CrossEntropyLoss())
        assert (net[0].weight.sharding.parts, len(net[0].weight.sharding.copies)) == expected
        weights, kept = [list(each.parameters()) for each in (net, twin)], [{}, {}]
        with traffic.recorded() as seen:
            for rows, habits in [(9, ["AdamW", "clip"]), (1, ["trust", "average", "flatten"] if LONG else [])]:
                x, y = batch(rows)
                assert_same_call(model, twin, x)
                assert_same_step(model, twin, x, target=y)
                assert_cannot_deadlock(model)
                assert sliced or rows == 1 or all(isinstance(each, int) for each in latest_placements(model).values())
                for habit in habits:
                    for pair in zip(weights, kept, strict=True):
                        HABITS[habit](*pair)
        seen.assert_cannot_deadlock()
        assert_same_call(copy.deepcopy(model), copy.deepcopy(twin), x)

    on_ranks(4, check)


def test_a_whole_step_borrows_slices_and_writes_them_back():
    def shrink(self, x):
        self.linear.weight.data.mul_(0.9)
        return self.linear(x) if x.sum() > 0 else -self.linear(x)

    def check():
        changes = {"degree": 2, "parallelism": "tensor", "slices": (WeightSlices("0.linear.weight", 0, FUSED),)}
        for seat in (ALL, GATHERED):
            model, twin = place(
                "auto", nn.Sequential(Function(shrink, linear=nn.Linear(4, 9))), [seat], changes=changes
            )
            assert model.module[0].linear.weight.sharding.group_slice == Shard(0, FUSED)
            for _ in range(2):
                assert_same_call(model, twin, torch.randn(6, 4))

    on_ranks(4, check)


def test_replicas_of_a_shard_that_drift_apart_are_an_error():
    def check():
        model, _ = place("auto", net := declare(), [GATHERED | {"shards": 2}])
        model(batch()[0])
        net[1].weight.piece.data.add_(dist.get_rank() == 3)
        with pytest.raises(gm.PlanError, match=r"ranks 1 and 3 have drifted apart.*'1\.weight'"):
            model(batch()[0])

    on_ranks(4, check)


def test_slices_that_do_not_fit_the_model_are_refused():
    def check():
        for name, complaint in [("9.weight", "does not have"), ("3.weight", r"do not make up float64\[5, 9\]")]:
            changes = {"degree": 2, "parallelism": "tensor", "slices": (WeightSlices(name, 0, FUSED),)}
            with pytest.raises(gm.PlanError, match=complaint):
                place("auto", declare(), [ALL], changes=changes)
        with pytest.raises(gm.PlanError, match="3 shards, which do not divide its 4 workers"):
            place("auto", declare(), [GATHERED | {"shards": 3}])

    on_ranks(4, check)
