"""Each rank gets its share of rank 0's weights, and no more."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphmod as gm
from graphmod.distributed.initial import materialise
from graphmod.distributed.placing import place_weights
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of
from graphmod.distributed.world import current_world
from graphmod.sharding.holdings import Sharding
from tests.ranks.support import on_ranks

WANTED = {
    "table.weight": Sharding.of((0, 1, 2), 0),
    "wide.weight": Sharding.of((2, 0), 1),
    "wide.bias": Sharding((1,)),
    "norm.running_mean": Sharding((1, 2)),
    "rnn.weight_ih_l0": Sharding.of((0, 1, 2), 0),
    "conv.weight": Sharding.of((0, 1, 2), 0),
}
OTHER = {"head.weight": Sharding.of((1, 2), 1), "wide.weight": Sharding((1,)), "wide.bias": Sharding.of((0, 2), 0)}


def mixed(seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(7, 5, padding_idx=3),
            "wide": nn.Linear(5, 4, dtype=torch.complex64),
            "norm": nn.BatchNorm1d(4),
            "rnn": nn.LSTM(2, 2),
            "conv": nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last),
            "head": nn.Linear(5, 7, bias=False),
        }
    )
    model.head.weight = model.table.weight
    return model


def assert_shares(holdings, whole, wanted):
    rank = dist.get_rank()
    for holding in holdings:
        everyone = Sharding(tuple(range(dist.get_world_size())))
        sharding = next((wanted[name] for name in holding.names if name in wanted), everyone)
        expected, ranks = whole[holding.names[0]], sharding.ranks
        assert (holding.sharding, holding.tensor.shape) == (sharding, expected.shape)
        assert isinstance(holding.tensor, ShardedTensor) == (sharding != everyone)
        if rank not in ranks:
            expected = expected.new_empty(0)
        elif cut := sharding.group_slice:
            places = torch.tensor([place for place, length in cut.runs for _ in range(length)])
            expected = expected.index_select(cut.dim, (places == ranks.index(rank) % sharding.degree).nonzero()[:, 0])
        if rank in ranks and sharding.dim is not None:
            shard = ranks.index(rank) // sharding.degree % sharding.shards
            expected = expected.tensor_split(sharding.shards, sharding.dim)[shard]
        torch.testing.assert_close(piece_of(holding.tensor).detach(), expected, rtol=0, atol=0)
        assert piece_of(holding.tensor).untyped_storage().nbytes() == expected.nbytes


def test_ranks_get_their_share_of_rank_zeros_weights_in_their_own_parameters():
    def check():
        model = mixed(seed=dist.get_rank())
        model.norm.running_mean.normal_()
        expected = mixed()
        expected.norm.running_mean.normal_()
        before = list(model.parameters())
        holdings = place_weights(model, WANTED, current_world())
        assert_shares(holdings, expected.state_dict(), WANTED)
        assert all(holding.tensor is weight for holding, weight in zip(holdings, before, strict=False))
        assert model.head.weight is model.table.weight and holdings[0].names == ("table.weight", "head.weight")

    on_ranks(3, check)


def test_placing_again_gathers_from_the_former_holders():
    def check():
        model = mixed(seed=dist.get_rank())
        before = list(model.parameters())
        for wanted in (WANTED, OTHER, {}):
            holdings = place_weights(model, wanted, current_world())
            assert_shares(holdings, mixed().state_dict(), wanted)
        assert all(after is weight for after, weight in zip(model.parameters(), before, strict=True))
        assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(model.rnn(torch.ones(3, 2)), mixed().rnn(torch.ones(3, 2)))

    on_ranks(3, check)


def test_a_slice_gets_its_gradient_while_an_earlier_output_lives():
    def check():
        layer = nn.Linear(4, 6)
        earlier = layer(torch.ones(4))
        weight = place_weights(layer, {"weight": Sharding.of((0, 1, 2), 0)}, current_world())[0].tensor
        weight.sum().backward()
        assert earlier.grad_fn and torch.equal(weight.grad, torch.ones(6, 4))

    on_ranks(3, check)


def test_a_module_with_sliced_weights_can_be_called_and_copied_but_not_saved(tmp_path):
    def check():
        x = gm.Input(4)
        graph = gm.Graph(x, x >> nn.Linear(4, 6, bias=False))
        expected, whole = graph(torch.ones(2, 4)), copy.deepcopy(graph.state_dict())
        place_weights(graph, {"linear.weight": Sharding.of((0, 1), 0)}, current_world())
        for module in (graph, graph.linear):
            torch.testing.assert_close(module(torch.ones(2, 4)), expected)
        assert_shares(place_weights(copy.deepcopy(graph), {}, current_world()), whole, {})
        with pytest.raises(gm.GraphError, match="Use save_checkpoint"):
            gm.save(graph, tmp_path / "graph.safetensors")

    on_ranks(3, check)


def test_only_rank_zero_needs_real_weights():
    def check():
        with torch.device("meta" if dist.get_rank() else "cpu"):
            model = mixed()
        assert_shares(place_weights(model, WANTED, current_world()), mixed().state_dict(), WANTED)

    on_ranks(3, check)


class Orthogonal(nn.Module):
    """Its initialiser reads what its child's wrote, and replaces a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.position = nn.Parameter(torch.empty(3, 6))
        self.register_buffer("mask", torch.empty(3, 3, dtype=torch.bool))

    def reset_parameters(self):
        nn.init.orthogonal_(self.first.weight)
        self.second.weight.data.mul_(0.1)
        nn.init.trunc_normal_(self.position, std=0.02)
        self.mask = torch.ones(3, 3, dtype=torch.bool).tril()


def on_meta():
    with torch.device("meta"):
        model = mixed()
        model.update({"big": nn.Linear(700, 900), "own": Orthogonal(), "attention": nn.MultiheadAttention(8, 2)})
    return model


def test_meta_weights_get_each_modules_own_initial_values():
    materialise(model := on_meta())
    assert model.head.weight is model.table.weight and model.table.weight.abs().max() > 1
    assert not model.table.weight[3].any() and model.table.weight[[2, 4]].all()
    assert model.big.weight.abs().max().item() == pytest.approx(700**-0.5, rel=1e-3)
    assert model.big.weight.std().item() == pytest.approx((3 * 700) ** -0.5, rel=1e-2)
    assert len(model.big.weight.unique(dim=0)) == 900 and not model.own.first.bias.equal(model.own.second.bias)
    torch.testing.assert_close(model.norm.state_dict(), nn.BatchNorm1d(4).state_dict())
    torch.testing.assert_close(model.own.first.weight @ model.own.first.weight.T, torch.eye(6))
    assert 0 < model.own.second.weight.abs().max() < 0.1 * 6**-0.5 and 0 < model.own.position.abs().max() < 0.1
    assert model.own.mask.sum() == 6 and not model.attention.out_proj.bias.any()
    assert model.rnn(torch.ones(3, 2))[0].isfinite().all()


@pytest.mark.parametrize("dim", [0, 1])
def test_meta_weights_are_the_same_under_every_plan(dim):
    wanted = WANTED | {"big.weight": Sharding.of((0, 1, 2), dim), "own.first.weight": Sharding.of((1, 2), dim)}
    materialise(expected := on_meta())

    def check():
        model = on_meta()
        torch.manual_seed(dist.get_rank())
        assert_shares(place_weights(model, wanted, current_world()), expected.state_dict(), wanted)

    on_ranks(3, check)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        real = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_meta]
        self.size = max([self.size, *(each.untyped_storage().nbytes() for each in real)])
        return result


def test_no_rank_ever_allocates_a_whole_sliced_weight():
    def largest():
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(3000, 600, padding_idx=0), nn.Linear(600, 3000))
        with Largest() as mode:
            place_weights(
                model, {"0.weight": Sharding.of((0, 1, 2), 0), "1.weight": Sharding.of((0, 1, 2), 1)}, current_world()
            )
        return mode.size

    assert on_ranks(3, largest) == [3000 * 600 * 4 // 3] * 3


def test_a_real_child_keeps_its_weights_under_a_meta_parent():
    with torch.device("meta"):
        model = Orthogonal()
    model.second = nn.Linear(6, 6)
    before = copy.deepcopy(model.second.state_dict())
    materialise(model)
    torch.testing.assert_close(model.second.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("base", [nn.Module, nn.LayerNorm, Orthogonal])
def test_a_meta_tensor_that_nothing_initialises_is_refused(base):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), base(*[3] * (base is nn.LayerNorm)))
        model[1].scale = nn.Parameter(torch.ones(3))
    with pytest.raises(gm.PlanError, match=r"'1\.scale' was declared on the meta device"):
        materialise(model)
    assert all(weight.is_meta for weight in model.parameters())


def test_ranks_with_different_weights_all_get_an_error():
    def check():
        model = nn.Linear(3, 4 if dist.get_rank() == 2 else 5)
        with pytest.raises(gm.PlanError, match=r"rank 0 has 'weight' \(float32\[5, 3\]\), rank 2 has .*\[4, 3\]"):
            place_weights(model, {"weight": Sharding((0,))}, current_world())
        assert model.weight.shape[1] == 3

    on_ranks(3, check)


def test_a_rank_loads_a_whole_state_dict_or_its_own():
    def check():
        model, world = mixed(), current_world()
        holdings = place_weights(model, WANTED, world)
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict(other := mixed(1).state_dict())
        assert_shares(holdings, other, WANTED)
        model.load_state_dict(own)
        assert_shares(holdings, mixed().state_dict(), WANTED)
        with pytest.raises(RuntimeError, match=r"size mismatch for wide\.weight"):
            model.load_state_dict(other | {"wide.weight": torch.ones(9, 9)})

    on_ranks(3, check)
