"""Random graphs, batches, dtypes and devices against plain PyTorch.

The examples are the same at every run. Set GRAPHMOD_EXAMPLES to a number for that many fresh ones.
"""

from hypothesis import event, given

from tests.recipes import check, examples, recipes


@examples(120)
@given(recipe=recipes([1, 2, 2, 3, 3, 4, 4], [None, "single", "auto", "data", "data", "model", "pipeline"]))
def test_where_a_graph_runs_never_changes_what_it_computes(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))


@examples(120)
@given(recipe=recipes([1, 2, 3, 4], ["seats"]))
def test_any_seats_micro_batches_and_spans_give_the_same(recipe, workers):
    event(check(recipe, workers(recipe["devices"])))
