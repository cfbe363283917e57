"""Random graphs, batches and seats on real ranks, against plain PyTorch."""

import torch.distributed as dist
from hypothesis import event, given

from tests.fusion.support import fusing_at_any_cost
from tests.ranks import traffic
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.recipes import branched, check, examples, grouped_recipes, pipelines, recipes, replayed
from tests.replay.support import counting_replays, graphs_on_the_cpu
from tests.sweeps import LONG

SHARDINGS = [None, None, None, "columns", "rows", "gathered", "experts"]
GATHERED = recipes([2, 4], ["seats"], ["gathered"])


def compare(model, modules, twins, tolerance):
    pairs = {module: twin for module, twin in zip(modules, twins, strict=True) if module is not None}
    for module, twin in pairs.items():
        assert_same_share(model, twin, tolerance, within=module)


def on_a_rank(recipe):
    with traffic.recorded() as seen:
        outcome = check(recipe, ["cpu"] * dist.get_world_size(), compare)
    seen.assert_cannot_deadlock()  # What the ranks really did, beside the programs that they were to run.
    return outcome


@examples(60 if LONG else 10)
@given(recipe=recipes([2, 3, 4] if LONG else [2, 3], ["seats"] * 4 + ["data", "model", "pipeline", "auto"], SHARDINGS))
def test_ranks_compute_what_one_device_does(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])


@examples(60 if LONG else 5)
@given(recipe=grouped_recipes([2, 4], [None, None, "gathered"], ranks=True))
def test_groups_of_ranks_compute_what_one_device_does(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])


@examples(60 if LONG else 4)
@given(recipe=pipelines(recipes([2, 3], ["seats"], SHARDINGS) | grouped_recipes([2, 4]) | GATHERED))
def test_ranks_give_the_same_under_any_schedule(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])


@examples(30 if LONG else 1)
@given(recipe=recipes([2, 3], ["seats"], ["experts"]).filter(lambda recipe: not recipe["dtype"].is_complex))
def test_so_do_ranks_with_spread_experts(recipe):
    everyone = recipe["seats"][0] | {"workers": tuple(range(recipe["devices"]))}
    more = {"nodes": [("experts", 0, 0, None), *recipe["nodes"]], "seats": [everyone] * 4 + recipe["seats"]}
    event(on_ranks(recipe["devices"], on_a_rank, recipe | more)[0])


def fused_and_replayed(recipe):
    with fusing_at_any_cost() as fused, graphs_on_the_cpu(), counting_replays() as replays:
        on_a_rank(recipe)
    return len(fused), len(replays)


def test_so_do_ranks_that_fuse_and_replay():
    plain, counts = recipes([2], ["seats", "seats", "data", "model", "pipeline"], SHARDINGS), []

    @examples(150 if LONG else 8)
    @given(recipe=branched(plain) | replayed(branched(plain) | pipelines(plain)))
    def each(recipe):
        counts.extend(on_ranks(recipe["devices"], fused_and_replayed, recipe))

    each()
    assert all(map(any, zip(*counts, strict=True)))
