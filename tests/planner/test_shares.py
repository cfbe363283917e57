"""Devices that differ in speed or memory."""

import copy
import dataclasses
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import graphmod as gm
from graphmod.costs.speeds import Identity, best_times
from graphmod.planner.matching import cut_to_match
from graphmod.planner.rows import shared_sizes
from graphmod.planner.schedule import even_sizes
from tests.ranks.support import on_ranks
from tests.recipes import examples
from tests.scheduled import assert_same_step, mlp, place
from tests.support import assert_close, assert_same_state, latest_regions


@examples(50)
@given(st.integers(0, 200), st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8))
def test_no_row_could_move_to_where_it_is_done_sooner(spare, shares):
    sizes = shared_sizes(rows := len(shares) + spare, tuple(shares))
    assert sum(sizes) == rows and min(sizes) >= 1
    latest = max((size / share for size, share in zip(sizes, shares, strict=True) if size > 1), default=0)
    assert all((size + 1) / share >= latest * (1 - 1e-12) for size, share in zip(sizes, shares, strict=True))
    assert list(shared_sizes(rows, (shares[0],) * len(shares))) == even_sizes(rows, len(shares))


def sizes_of(model):
    return latest_regions(model)[0].layout.partition.sizes


@pytest.mark.usefixtures("float64")
def test_rows_follow_the_shares_at_every_size(workers):
    model, twin = place(workers(3), mlp(), [(0, 1, 2)], changes={"shares": (1, 3, 0.01)}, loss=nn.MSELoss())
    expected = {9: (2, 6, 1), 13: (3, 9, 1), 17: (4, 12, 1), 21: (5, 15, 1), 41: (10, 30, 1), 3: (1, 1, 1), 2: (1, 1)}
    for rows, sizes in expected.items():
        assert_same_step(model, twin, torch.randn(rows, 4), target=torch.randn(rows, 4))
        assert sizes_of(model) == sizes


@pytest.mark.usefixtures("float64")
def test_each_rank_loads_its_own_share():
    def run():
        torch.manual_seed(0)
        model, twin = place(["cpu"] * 2, mlp(), [(0, 1)], 2, changes={"shares": (1, 3)}, loss=nn.MSELoss())
        x, y = torch.randn(2, 16, 4)
        ((ours, target),) = model.loader(TensorDataset(x, y), 16)
        torch.testing.assert_close(model.step(ours, target=target), model.plan.loss(twin(x), y))
        with pytest.raises(gm.PlanError, match="rank 1 has another plan"):
            gm.parallelize(mlp(), plan=dataclasses.replace(model.plan, shares=(1, 1 + dist.get_rank())))
        return [len(piece) for piece in ours.pieces if piece is not None], sizes_of(model)

    assert on_ranks(2, run) == [([2, 2], (2, 6, 2, 6)), ([6, 6], (2, 6, 2, 6))]


@pytest.mark.parametrize("shares", [(1,), (1, 0), (1, -1), (1, float("nan")), (1, float("inf")), (1, "2")])
def test_bad_shares_are_refused(shares):
    with pytest.raises(gm.PlanError, match=r"damaged: it has .*share"):
        place(["cpu"] * 2, mlp(), [(0, 1)], changes={"shares": shares})


def chain(layers, width=4096, rows=4096):
    with torch.device("meta"):
        return mlp(width, layers), (torch.empty(rows, width),)


def planned(layers, strategy, rows=4096, microbatches=None, **hardware):
    options = {"strategy": strategy, "microbatches": microbatches, "loss": nn.MSELoss()}
    return gm.plan(*chain(layers, rows=rows), hardware=gm.Hardware(link_bandwidth=3e11, **hardware), **options)


def layers_on(plan):
    seats = [node.workers for node in plan.nodes if node.layer.startswith("Linear")]
    return [seats.count((worker,)) for worker in range(len(plan.devices))]


HALF = {"flops": [2e13, 1e13, 1e13], "memory_bandwidth": [6e11, 3e11, 3e11]}


@pytest.mark.parametrize("ranks", [False, True])
def test_a_device_of_twice_the_speed_gets_twice_the_rows(ranks):
    plan = planned(2, "data", 1 << 16, devices=3, ranks=ranks, **HALF)
    assert plan.shares == (1, 0.5, 0.5) and plan.nodes[0].rows == (1 << 15, 1 << 14, 1 << 14)
    assert f"to match the speeds: 50.0% for {'rank' if ranks else 'worker'} 0; 25.0% for" in str(plan)
    assert gm.Plan.from_json(plan.to_json()) == plan
    # As two of the fast kind would, and each holds the activations of its own rows.
    two = planned(2, "data", 1 << 16, devices=2, ranks=ranks)
    assert plan.step_time == pytest.approx(two.step_time, rel=0.03) and not two.shares
    peaks = [each.peak_bytes for each in plan.forecasts]
    assert peaks[0] == pytest.approx(two.forecasts[0].peak_bytes, rel=0.1) and peaks[1] < 0.6 * peaks[0]


def test_equal_numbers_for_each_device_change_nothing():
    listed = planned(2, "auto", devices=2, flops=[1e13] * 2, memory=(1e10, 1e10))
    assert listed == planned(2, "auto", devices=2, flops=1e13, memory=1e10)


@pytest.mark.parametrize("strategy", ["model", "pipeline"])
def test_stages_match_the_speeds(strategy):
    plan = planned(16, strategy, devices=3, **HALF)
    assert layers_on(plan) == [8, 4, 4] and not plan.shares and "100% for worker 0; 50% for workers 1-2" in str(plan)


def test_a_fast_device_gets_no_more_layers_than_it_has_room_for():
    plan = planned(16, "pipeline", 256, devices=3, memory=[2e9, 8e9, 8e9], **HALF)
    assert 3 <= layers_on(plan)[0] < 8 and all(each.peak_bytes < each.capacity for each in plan.forecasts)


def test_a_very_slow_device_is_left_out_or_gets_one_row():
    hardware = {"devices": 3, "flops": [1, 2e13, 2e13]}
    assert {worker for node in planned(2, "auto", **hardware).nodes for worker in node.workers} == {1, 2}
    assert gm.Plan.from_json(planned(2, "data", **hardware).to_json()).nodes[0].rows == (1, 2048, 2047)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("figures", [{"flops": [3e6, 3e6, 3e6, 1e6]}, {"memory": [1e9, 1e9, 1e9, 6e5]}])
def test_a_group_gets_the_rows_that_suit_its_weakest_worker(figures, workers):
    module, (x, target) = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), torch.randn(2, 2048, 8)
    twin, hardware = copy.deepcopy(module), gm.Hardware(devices=4, **figures)
    options = {"devices": workers(4), "hardware": hardware, "mesh": {"tensor": 2}, "loss": nn.MSELoss()}
    model = gm.parallelize(module, (x,), **options)
    assert_same_step(model, twin, x, target=target)
    first, _, weak, _ = rows = model.plan.nodes[0].rows
    assert (
        model.plan.degree == 2
        and rows == sizes_of(model) == (first, first, weak, weak)
        and first / 4 < weak < first / 2
    )


@pytest.mark.usefixtures("float64")
def test_a_small_device_gets_the_rows_that_it_has_room_for(sim):
    module, x, target = mlp(16, 8), torch.randn(4096, 16), torch.randn(4096, 16)
    twin = copy.deepcopy(module)
    with sim.capacity(1 << 20, ["sim:1"]), sim.capacity(8 << 20, ["sim:0", "sim:2"]):
        model = gm.parallelize(module, (x,), devices=sim.DEVICES[:3], strategy="data", loss=nn.MSELoss())
        found = model.step(x, target=target)
    assert [each.peak_bytes for each in model.plan.forecasts] == pytest.approx(sim.peaks()[:3], rel=0.15)
    first, small, _ = sizes_of(model)
    assert model.plan.nodes[0].rows == sizes_of(model) and 400 < small < first / 2 and "room" in str(model.plan)
    (expected := nn.functional.mse_loss(twin(x), target)).backward()
    assert_close(found, expected.detach())
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"flops": [1e9]}, "1 number for 2 devices"), ({"memory": [1e9, 0]}, r"`memory\[1\]` must be a finite number")],
)
def test_bad_lists_of_figures_are_refused(options, message):
    with pytest.raises(gm.PlanError, match=message):
        gm.Hardware(devices=2, **options)


def test_only_a_difference_that_lasts_counts():
    def rounds(*first):
        return itertools.chain(first, itertools.repeat(first[-1])).__next__

    alike = [Identity("a", place) for place in range(3)]
    assert best_times(alike, rounds([1, 1.5, 3], [2, 1.3, 2.5], [1, 1.1, 1.15])) == [1, 1, 1]
    assert best_times([*alike, alike[0]], rounds([1, 1.5, 3, 9], [1, 1.5, 2, 9])) == [1, 1, 2, 1]
    assert best_times([*alike[:2], Identity("b", 3), Identity("c", 4)], rounds([1, 1.5, 1.05, 1.3])) == [1, 1, 1, 1.3]


def test_measuring_finds_the_slow_rank(tmp_path):
    def run(folder):
        def time_work(work, device, best=False):
            return 1e-3 * (1 + 2 * dist.get_rank())

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRAPHMOD_CACHE", folder)
            patch.setattr("graphmod.costs.measuring.time_work", time_work)
            same = gm.plan(nn.Linear(4, 4), (torch.randn(8, 4),), strategy="data", memory=1 << 16)
            patch.setattr("graphmod.costs.measuring.identity", lambda device: Identity("cpu", dist.get_rank()))
            apart = gm.plan(nn.Linear(4, 4), (torch.randn(8, 4),), strategy="data", memory=1 << 16)
        return same.nodes[0].rows, apart.nodes[0].rows

    assert on_ranks(2, run, str(tmp_path)) == [((4, 4), (6, 2))] * 2


@examples(60)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 3)), min_size=1, max_size=7),
    st.lists(st.tuples(st.sampled_from([0.1, 0.5, 1]), st.sampled_from([5, 15, math.inf])), min_size=1, max_size=3),
)
def test_a_matched_cut_fits_and_is_as_fast_as_any(units, seats):
    def time(stages):
        held = [[unit for unit, at in zip(units, stages, strict=True) if at == stage] for stage in range(len(seats))]
        pairs = list(zip(held, seats, strict=True))
        fits = all(sum(unit[1] for unit in own) <= room for own, (_, room) in pairs)
        return max(sum(unit[0] for unit in own) / speed for own, (speed, _) in pairs) if fits else math.inf

    best = min(map(time, itertools.combinations_with_replacement(range(len(seats)), len(units))))
    found = cut_to_match(*zip(*units, strict=True), *zip(*seats, strict=True))
    assert best == math.inf if found is None else found == sorted(found) and time(found) <= 1.03 * best < math.inf
