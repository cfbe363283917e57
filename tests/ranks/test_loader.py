"""Each sample is read once an epoch, by the rank that needs it, into the same batches under every plan."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from graphmod.devices import CPU
from graphmod.distributed.batches import Batch
from graphmod.distributed.loader import Loader
from graphmod.distributed.world import current_world
from graphmod.tables import map_type
from graphmod.tracing.specs import Partition
from tests.ranks.support import on_ranks


class Samples(data.Dataset):
    """It augments at random, and notes what was read."""

    def __init__(self, length=10):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.rand(5000) + random.random() + np.random.rand()
        return {"x": noise, "more": (index, f"sample {index}")}


def loader(dataset, batch_size=4, workers=None, microbatches=1, **options):
    world = current_world()
    partition_of = world and (
        lambda rows: Partition.over(rows, workers or world.ranks, [CPU] * world.size, microbatches)
    )
    return Loader(dataset, batch_size, world, partition_of, **options)


def wholes(batches):
    return [map_type(Batch, Batch.whole, batch) for batch in batches]


def assert_same(actual, expected):
    assert [each["more"][1] for each in actual] == [each["more"][1] for each in expected]
    tensors = [[(each["x"], each["more"][0]) for each in side] for side in (actual, expected)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("workers, microbatches, reads", [(None, 1, [5, 3, 2]), ((2, 1), 2, [0, 5, 5])])
def test_ranks_read_their_own_rows_of_the_same_batches(workers, microbatches, reads):
    def epochs():
        torch.manual_seed(0)
        batches = loader(dataset := Samples(), 4, workers, microbatches, shuffle=True)
        found = [*batches, *batches]
        for x in (batch["x"] for batch in found if dist.is_initialized()):
            for piece, rank, rows in zip(
                x.pieces, x.spec.partition.workers, x.whole().split(x.spec.partition.sizes), strict=True
            ):
                assert torch.equal(piece, rows) if rank == dist.get_rank() else piece is None
        return wholes(found), dataset.read, len(batches), torch.rand(1)

    expected, order, length, next_draw = epochs()
    assert length == 3 and sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert len({each["x"][row, 0].item() for each in expected for row in range(len(each["x"]))}) == 20
    results = on_ranks(3, epochs)
    assert [len(read) // 2 for _, read, _, _ in results] == reads
    assert sorted(index for _, read, _, _ in results for index in read) == sorted(order)
    for batches, _, _, draw in results:
        assert_same(batches, expected)
        assert draw == next_draw


def test_ranks_with_different_seeds_follow_rank_zero():
    def order():
        torch.manual_seed(dist.get_rank())
        return [each["more"][1] for each in loader(Samples(), shuffle=True, drop_last=True)]

    first, second = on_ranks(2, order)
    assert first == second and list(map(len, first)) == [4, 4]


def test_a_batch_acts_as_its_whole_tensor():
    def check():
        x, y = torch.randn(5, 5000), torch.arange(5)
        ((big, small),) = loader(data.TensorDataset(x, y), 8)
        assert (len(big), big.shape, big.size(1), big.ndim, big.dtype) == (5, x.shape, 5000, 2, x.dtype)
        if dist.get_rank() == 0:  # A small one needs no other rank.
            assert (y == small).all() and (small + 1).tolist() == [1, 2, 3, 4, 5] and small[3] == 3
        assert isinstance(double := big.to("cpu", torch.float64), Batch) and torch.equal(double, x.double())
        assert torch.nn.functional.mse_loss(x, big) == 0 and torch.equal(2 * big.T, 2 * x.T)
        big.mul_(2)
        assert torch.equal(big, 2 * x)

    on_ranks(2, check)


def test_a_collate_function_sees_the_whole_batch():
    sentences = [torch.arange(length) for length in (2, 7, 3, 1, 4)]

    def collate(samples):
        return pad_sequence(samples) + torch.rand(1)

    def padded():
        torch.manual_seed(0)
        return list(loader(sentences, 3, collate_fn=collate))

    expected = padded()
    assert [each.shape for each in expected] == [(7, 3), (4, 2)]
    torch.testing.assert_close(on_ranks(3, padded), [expected] * 3, rtol=0, atol=0)

    def unpadded():
        with pytest.raises(ValueError, match=r"samples of one batch differ: .*\[2\].* rank 1 read .*\[7\]"):
            list(loader(sentences, 3))

    on_ranks(3, unpadded)


class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.rand(1) + index for index in range(7))


def test_a_stream_is_used_once_too():
    def read():
        torch.manual_seed(0)
        return list(loader(Stream(), 3))

    expected = read()
    assert torch.cat(expected).long().flatten().tolist() == list(range(7))
    torch.testing.assert_close(on_ranks(2, read), [expected] * 2, rtol=0, atol=0)


def test_worker_processes_read_the_same_batches():
    def read(**options):
        torch.manual_seed(0)
        batches = loader(Samples(5), shuffle=True, **options)
        return wholes([*batches, *batches])

    assert_same(on_ranks(2, read, num_workers=1, persistent_workers=True)[1], read())


@pytest.mark.parametrize("stop", [1, 3])
def test_a_loader_goes_on_where_it_stopped(stop):
    def make():
        return loader(Samples(), shuffle=True, generator=torch.Generator().manual_seed(1))

    unbroken, broken = make(), make()
    expected = [*unbroken, *unbroken]
    for _ in zip(range(stop), broken, strict=False):
        state = broken.state_dict()

    def resume():
        (batches := make()).load_state_dict(state)
        return wholes([*batches, *batches])

    assert_same(on_ranks(2, resume)[0], expected[stop:])
    with pytest.raises(ValueError, match="10 samples in batches of 4, and now has 10 samples in batches of 5"):
        loader(Samples(), 5).load_state_dict(state)


def test_mistakes_are_named():
    dataset = Samples()
    with pytest.raises(TypeError, match="not a loader"):
        loader(data.DataLoader(dataset))
    with pytest.raises(ValueError, match="at least 1, not 0"):
        loader(dataset, 0)
    with pytest.raises(ValueError, match="Leave out DistributedSampler"):
        loader(dataset, sampler=data.DistributedSampler(dataset, 2, 0))
    assert list(loader(Samples(0))) == []


def test_a_sample_that_cannot_be_read_is_an_error_on_every_rank():
    def check():
        with pytest.raises(KeyError, match="3"):
            list(loader({0: 0.0, 1: 1.0, 2: 2.0, 4: 4.0}))
        return len(list(loader(Samples())))

    assert on_ranks(2, check) == [3, 3]
