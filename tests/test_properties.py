"""Random graphs, batches, dtypes and devices against plain PyTorch.

The examples are the same at every run. Set GRAPHMOD_EXAMPLES to a number for that many fresh ones.
"""

import torch
from hypothesis import event, example, given

from tests.fusion.support import fusing_at_any_cost
from tests.recipes import branched, check, examples, grouped_recipes, pipelines, recipes, replayed
from tests.replay.support import counting_replays
from tests.sweeps import LONG

# The loss ignores the BatchNorm's output, which travels to it in one bundle with the other.
IGNORED = {
    "dtype": torch.float64,
    "width": 2,
    "inputs": [False],
    "nodes": [("batch norm", 0, 0, "table"), ("linear", 1, 0, "table")],
    "devices": 2,
    "strategy": "auto",
    "loss": "standard",
    "calls": [(2, True, False, False)],
}


@examples(120 if LONG else 20)
@example(recipe=IGNORED)
@given(recipe=recipes([1, 2, 2, 3, 3, 4, 4], [None, "single", "auto", "data", "data", "model", "pipeline"]))
def test_where_a_graph_runs_never_changes_what_it_computes(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))


@examples(120 if LONG else 20)
@given(recipe=recipes([1, 2, 3, 4], ["seats"]))
def test_any_seats_micro_batches_and_spans_give_the_same(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))


@examples(100 if LONG else 12)
@given(recipe=grouped_recipes([2, 3, 4, 4]))
def test_groups_give_the_same(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))


@examples(80 if LONG else 6)
@given(recipe=pipelines(recipes([2, 3, 4], ["seats"])))
def test_any_schedule_of_any_stages_gives_the_same(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))


def test_fused_branches_give_the_same(workers):
    @examples(300 if LONG else 20)
    @given(recipe=branched(recipes([1, 2, 3], [None, None, "single", "data", "model", "pipeline", "seats", "seats"])))
    def each(recipe):
        event(check(recipe, workers(recipe["devices"])))

    with fusing_at_any_cost() as fused:
        each()
    assert len(set(fused)) > 4


def test_replayed_steps_give_the_same(workers):
    plain = recipes([1, 2, 3], ["single", "data", "model", "pipeline", "seats"])

    @examples(150 if LONG else 8)
    @given(recipe=replayed(plain | branched(plain) | pipelines(recipes([2, 3], ["seats"]))))
    def each(recipe):
        event(check(recipe, workers(recipe["devices"])))

    with fusing_at_any_cost(), counting_replays() as replays:
        each()
    assert len(set(replays)) > 4
