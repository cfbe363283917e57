"""Random graphs, batches and seats on real ranks, against plain PyTorch."""

import torch.distributed as dist
from hypothesis import event, given

from tests.ranks import traffic
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.recipes import check, examples, grouped_recipes, pipelines, recipes
from tests.sweeps import LONG

SHARDINGS = [None, None, None, "columns", "rows", "gathered"]


def compare(model, modules, twins, tolerance):
    pairs = {module: twin for module, twin in zip(modules, twins, strict=True) if module is not None}
    for module, twin in pairs.items():
        assert_same_share(model, twin, tolerance, within=module)


def on_a_rank(recipe):
    with traffic.recorded() as seen:
        outcome = check(recipe, ["cpu"] * dist.get_world_size(), compare)
    seen.assert_cannot_deadlock()  # What the ranks really did, beside the programs that they were to run.
    return outcome


@examples(60 if LONG else 20)
@given(recipe=recipes([2, 3], ["seats"] * 4 + ["data", "model", "pipeline", "auto"], SHARDINGS))
def test_ranks_compute_what_one_device_does(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])


@examples(60 if LONG else 10)
@given(recipe=grouped_recipes([2, 4], [None, None, "gathered"]))
def test_groups_of_ranks_compute_what_one_device_does(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])


@examples(60 if LONG else 4)
@given(recipe=pipelines([2, 3], SHARDINGS))
def test_ranks_give_the_same_under_any_schedule(recipe):
    event(on_ranks(recipe["devices"], on_a_rank, recipe)[0])
