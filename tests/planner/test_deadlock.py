"""The deadlock check, on the schedules that are really made and on some that are broken on purpose."""

import itertools
import random

import pytest

import graphmod as gm
from graphmod.planner import deadlock
from graphmod.planner.deadlock import PointToPoint
from graphmod.planner.schedule import SCHEDULES, Collective, Mesh, Message, Pass, Transfer, form_stages, schedule


def program(meshes, needs, microbatches, streamed, name="1f1b"):
    """Every worker of a stage sends to every worker of each stage that needs it."""
    stages = form_stages([Mesh(each) for each in meshes], needs, eager=False)
    messages = [
        Message(f"{source} to {target}", sender, receiver, Pass(False, source, batch), Pass(False, target, batch))
        for target, stage in enumerate(stages)
        for source in stage.needs
        for sender, receiver in itertools.product(stages[source].mesh.workers, stage.mesh.workers)
        for batch in range(microbatches)
    ]
    made = schedule(stages, microbatches, messages, streamed=streamed, name=name)
    return stages, [*made.forward, *made.backward]


def chain(workers, microbatches=4):
    return program([(each,) for each in range(workers)], [[], *zip(range(workers - 1))], microbatches, True)


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_of_any_stages_passes(seed):
    draw = random.Random(seed)
    meshes = [tuple(sorted(draw.sample(range(6), draw.randint(1, 3)))) for _ in range(draw.randint(2, 9))]
    needs = [draw.sample(range(node), min(node, draw.randint(1, 3))) for node in range(len(meshes))]
    microbatches = draw.randint(1, 5)
    for streamed, name in [(False, "1f1b"), *[(True, name) for name in SCHEDULES]]:
        stages, instructions = program(meshes, needs, microbatches, streamed, name)
        operations = deadlock.operations([(stages, instructions)])
        deadlock.check(operations)
        assert sum(map(len, operations.values())) >= len(set(meshes))
        assert_in_order(stages, microbatches, [each for each in instructions if isinstance(each, Pass)])


def assert_in_order(stages, microbatches, passes):
    """Every pass comes once, after those that it needs."""
    places = {each[:3]: place for place, each in enumerate(passes) if each.half != "weights"}
    halves = {each[:3]: place for place, each in enumerate(passes) if each.half == "weights"}
    assert len(places) + len(halves) == len(passes) and len(places) == 2 * len(stages) * microbatches
    assert halves.keys() == {each[:3] for each in passes if each.half == "input"}
    assert all(places[key] < place for key, place in halves.items())
    for (index, stage), batch in itertools.product(enumerate(stages), range(microbatches)):
        assert max(places[False, other, batch] for other in range(len(stages))) < places[True, index, batch]
        for need in stage.needs:
            assert places[False, need, batch] < places[False, index, batch]
            assert places[True, index, batch] < places[True, need, batch]


def test_crossing_sends_that_are_not_posted_together_are_caught():
    operations = deadlock.operations([chain(3)])
    deadlock.check(operations)
    sends_first = {
        worker: [(end,) for batch in own for end in sorted(batch, key=lambda end: end.sender != worker)]
        for worker, own in operations.items()
    }
    with pytest.raises(gm.PlanError, match=r"would deadlock:\n  worker 0 waits for .* from 0 to 1"):
        deadlock.check(sends_first)


def test_a_tied_weights_all_reduce_before_the_last_send_is_caught():
    stages, instructions = chain(3)
    tied = Collective("all_reduce embedding", (0, 2))
    operations = deadlock.operations([(stages, [*instructions, tied])])
    deadlock.check(operations)
    operations[2].insert(-2, operations[2].pop())
    with pytest.raises(gm.PlanError, match="worker 2 waits in all_reduce embedding"):
        deadlock.check(operations)


def test_sending_to_all_before_receiving_from_all_is_caught():
    def own(worker):
        others = [other for other in range(3) if other != worker]
        return [PointToPoint(worker, other, "x") for other in others] + [
            PointToPoint(other, worker, "x") for other in others
        ]

    deadlock.check({worker: [tuple(own(worker))] for worker in range(3)})
    with pytest.raises(gm.PlanError, match="would deadlock"):
        deadlock.check({worker: list(zip(own(worker))) for worker in range(3)})


def test_messages_or_collectives_that_would_pair_up_wrongly_are_caught():
    first, second = PointToPoint(0, 1, "a"), PointToPoint(0, 1, "b")
    with pytest.raises(gm.PlanError, match="mix two messages"):
        deadlock.check({0: [(first, second)], 1: [(second, first)]})
    one, other = Collective("one", (0, 1)), Collective("other", (0, 1))
    with pytest.raises(gm.PlanError, match="mix two collectives"):
        deadlock.check({0: [one, other], 1: [other, one]})


def test_a_receive_that_is_never_posted_is_caught():
    stages, instructions = chain(2)
    operations = deadlock.operations([(stages, instructions)])
    assert isinstance(instructions[-2], Transfer)
    operations[0].pop()
    with pytest.raises(gm.PlanError, match="worker 1 waits"):
        deadlock.check(operations)
