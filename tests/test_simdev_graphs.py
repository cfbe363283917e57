"""The simulated devices record and replay as CUDA graphs do, and catch the mistakes that a GPU would punish."""

import contextlib
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "sim:1"
REFUSED = "not permitted when a stream is capturing"


@pytest.fixture(autouse=True)
def _on_device(sim):
    gc.disable()  # Collecting a graph would invalidate the capture under way.
    with torch.accelerator.device_index(1):
        yield
    gc.enable()


def new_stream():
    return torch.Stream(DEVICE, priority=-1)


def current():
    return torch.accelerator.current_stream()


@contextlib.contextmanager
def capturing(stream=None, **options):
    graph = torch.sim.SIMGraph()
    with stream or new_stream():
        graph.capture_begin(**options)
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            graph.reset()
            raise
        graph.capture_end()


@contextlib.contextmanager
def invalidated(**options):
    with pytest.raises(RuntimeError, match="previous error during capture"), capturing(**options):
        yield


def forked():
    stream = new_stream()
    stream.wait_stream(current())
    return stream


def on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def numbers(count=4):
    return torch.arange(float(count), device=DEVICE)


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


def test_launches_count_kernels_and_copies_but_no_views_or_replays(sim):
    x = numbers()
    sim.reset()
    x.view(2, 2).t()[0], torch.empty_like(x).resize_(8), x.detach()
    assert sim.launches() == 0
    x + 1, x.clone(), x.to("sim:2")
    assert sim.launches() == 3
    with capturing() as graph:
        (x + 1).view(2, 2).exp()
    graph.replay(), graph.replay()
    assert (sim.launches(), sim.captures(), sim.replays(), graph.kernels, graph.depth) == (5, 1, 2, 2, 2)
    sim.reset()
    assert (sim.launches(), sim.captures(), sim.replays()) == (0, 0, 0)


def test_lists_are_copied_with_one_kernel_where_cuda_would(sim):
    sources = [numbers(), numbers(6).view(2, 3)]
    alike, unlike = [torch.zeros_like(each) for each in sources], [numbers(), numbers(6).view(3, 2).t()]
    for targets, launches in [(alike, 1), (unlike, 2), ([each.to("sim:2") for each in alike], 2)]:
        versions = [each._version for each in targets]
        sim.reset()
        torch._foreach_copy_(targets, sources)
        assert sim.launches() == launches
        assert all(each._version > version for each, version in zip(targets, versions, strict=True))
        assert_equal([each.cpu() for each in targets], [each.cpu() for each in sources])


def test_graphs_are_listed_until_they_are_reset_or_gone(sim):
    with capturing() as first:
        numbers()
    with capturing() as second:
        numbers()
    assert sim.graphs() == [first, second]
    first.reset()
    assert sim.graphs() == [second]
    del second
    assert sim.graphs() == []


def test_a_graphs_methods_must_come_in_order():
    graph = torch.sim.SIMGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="without capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with capturing() as graph:
        numbers()
        with pytest.raises(RuntimeError, match="already capturing"):
            torch.sim.SIMGraph().capture_begin()
        with pytest.raises(RuntimeError, match="does not end a capture"):
            graph.reset()
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            graph.pool()
        with new_stream(), pytest.raises(RuntimeError, match="same stream"):
            graph.capture_end()
    with new_stream(), pytest.raises(RuntimeError, match="already owns a capture"):
        graph.capture_begin()
    with invalidated(), pytest.raises(RuntimeError, match="replaying a graph"):
        graph.replay()
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.warns(UserWarning, match="empty"), capturing():
        pass


def test_new_streams_come_from_32_for_each_priority():
    streams = [new_stream() for _ in range(33)]
    assert len(set(streams)) == 32 and streams[0] == streams[32]
    assert not set(streams) & {torch.Stream(DEVICE) for _ in range(32)}


def test_capture_spreads_to_streams_that_wait_for_it():
    x = numbers()
    with capturing() as graph:
        first = x + 1
        with new_stream():
            assert not torch.sim.is_current_stream_capturing()
            ordinary = x * 5
        with (side := forked()):
            assert torch.sim.is_current_stream_capturing()
            left = (first * 2).neg()
        right = first * 3
        current().wait_event(side.record_event())
        total = left + right
    with side:
        assert not torch.sim.is_current_stream_capturing()
    assert ordinary.tolist() == [0, 5, 10, 15] and (graph.kernels, graph.depth) == (5, 4)
    graph.replay()
    assert total.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("work", ["none", "before the join", "after the join"])
def test_a_stream_that_is_not_joined_again_fails_the_capture(work):
    x = numbers()
    with pytest.raises(RuntimeError, match="unjoined"), capturing():
        side = forked()
        if work == "after the join":
            current().wait_stream(side)
        if work != "none":
            with side:
                x.add_(1)
    with side:
        assert (x + 1).tolist() == [1, 2, 3, 4]


def test_events_do_not_cross_a_captures_bounds():
    default, earlier = current(), new_stream().record_event()
    with invalidated(), pytest.raises(RuntimeError, match="default stream"):
        default.wait_stream(current())
    with invalidated(), pytest.raises(RuntimeError, match="recorded outside the capture"):
        current().wait_event(earlier)
    with invalidated(), pytest.raises(RuntimeError, match="another device"):
        torch.Stream("sim:2").wait_stream(current())
    with invalidated():
        inside = current().record_event()
        with invalidated(), pytest.raises(RuntimeError, match="recorded outside the capture"):
            current().wait_event(inside)
    with pytest.raises(RuntimeError, match="capture that has ended"):
        default.wait_event(inside)
    default.wait_event(new_stream().record_event(inside))


@pytest.mark.filterwarnings("ignore:The graph is empty")
def test_backward_through_a_forward_on_the_default_stream_is_refused():
    weight = numbers().requires_grad_()
    loss = weight.square().sum()
    with pytest.raises(RuntimeError, match=r"default stream|stream 0"), capturing():
        torch.autograd.grad(loss, weight)


def test_threads_capture_and_work_at_once():
    barrier = threading.Barrier(4, timeout=20)

    def work(worker):
        device = f"sim:{worker % 2}"
        x, graph = torch.full((4,), float(worker), device=device), torch.sim.SIMGraph()
        with torch.accelerator.device_index(worker % 2), torch.Stream(device):
            if worker:
                graph.capture_begin(capture_error_mode="thread_local")
            for _ in range(10):
                barrier.wait()
                x.add_(1)
                assert worker or x[0].item() > 0
            if worker:
                graph.capture_end()
                graph.replay()
        return x[0].item(), graph.kernels

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(10, 0), (11, 10), (12, 10), (13, 10)]


def test_capture_executes_nothing():
    norm, x = nn.BatchNorm1d(2).to(DEVICE), numbers().view(2, 2)
    before, state = copy.deepcopy(norm.state_dict()), torch.get_rng_state()
    with capturing():
        results = F.dropout(norm(x)), torch.rand(3, device=DEVICE), x.half()
        indices = x.argmax(0)
        x.zero_()
    assert_equal(norm.state_dict(), before)
    assert x.flatten().tolist() == [0, 1, 2, 3] and torch.equal(torch.get_rng_state(), state)
    assert all(each.isnan().all() for each in results) and indices.tolist() == [-1, -1]


def test_capture_does_not_depend_on_what_its_inputs_hold():
    table, ids = numbers(), torch.full((2,), 99, device=DEVICE)
    with capturing() as graph:
        results = table[ids], 6 // ids, table[:2].repeat_interleave(ids, output_size=5)
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph.replay()
    ids.copy_(torch.tensor([2, 3]))
    graph.replay()
    assert [each.tolist() for each in results] == [[2, 3], [3, 2], [0, 0, 1, 1, 1]]


def test_scalars_are_baked_in():
    x, scale = numbers().half(), torch.tensor(2.0)
    with capturing() as graph:
        y = x * scale + 0.5
    scale.fill_(10)
    x.add_(1)
    graph.replay()
    assert y.tolist() == [2.5, 4.5, 6.5, 8.5] and y.dtype == torch.float16


def test_replay_uses_the_recorded_addresses_and_bumps_no_version():
    weight, total = nn.Parameter(numbers()), numbers().zero_()
    with capturing() as graph, torch.no_grad():
        total += weight
    old, weight.data = weight.data, numbers() + 100
    total.unsqueeze_(0)
    version = total._version
    graph.replay()
    old.fill_(1)
    graph.replay()
    assert total.tolist() == [[1, 2, 3, 4]] and total._version == version


@pytest.mark.parametrize("how", ["data", "resized", "regrown"])
def test_replay_refuses_memory_that_has_been_freed(sim, how):
    x, count = numbers(), numbers().zero_()
    with capturing() as graph:
        count.add_(1)
        x.exp()
    if how == "data":
        x.data = numbers()
    else:
        x.untyped_storage().resize_(0)
    if how == "regrown":
        x.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match=r"aten::exp reads memory that has been freed \(float\[4\]\)"):
        graph.replay()
    assert not count.any() and sim.replays() == 0


def test_a_tensor_that_grows_during_capture_keeps_its_contents():
    x = numbers()
    with capturing() as graph:
        grown = (x + 1).resize_(64)
        out = torch.cumsum(x, 0, out=x.new_empty(0))
    graph.replay()
    assert grown[:4].tolist() == [1, 2, 3, 4] and out.tolist() == [0, 1, 3, 6]


def test_the_pool_counts_until_the_graph_and_its_tensors_are_gone(sim):
    x = numbers(64)
    with capturing() as graph:
        y = x.exp().exp().exp().exp().exp()
    assert sim.live()[1] == sim.peaks()[1] == 3 * 256
    del graph
    assert sim.live()[1] == 2 * 256
    del y
    assert sim.live()[1] == 256
    with sim.capacity(2 * 256), pytest.raises(torch.OutOfMemoryError), capturing():
        x.exp().exp()
    assert sim.live()[1] == 256


def test_a_freed_block_is_split_and_merged_for_its_own_stream_only(sim):
    with capturing() as graph:
        address = numbers(64).data_ptr()
        with (side := forked()):
            assert numbers(64).data_ptr() != address
        current().wait_stream(side)
        halves = [numbers(32), numbers(32)]
        assert [each.data_ptr() for each in halves] == [address, address + 128]
        del halves
        assert numbers(64).data_ptr() == address
    assert sim.live()[1] == 2 * 256 and graph.kernels == 5


def test_graphs_that_share_a_pool_overwrite_each_others_results():
    x, stream = numbers(), new_stream()
    with capturing(stream) as first:
        (x + 100).neg_()
    with capturing(stream, pool=first.pool()) as second:
        y = x + 1
    second.replay()
    assert y.tolist() == [1, 2, 3, 4]
    first.replay()
    assert y.tolist() == [-100, -101, -102, -103]
    pool = first.pool()
    first.reset(), second.reset()
    with pytest.raises(RuntimeError, match="pool has ended"), capturing(pool=pool):
        pass


def test_another_graphs_memory_lasts_as_long_as_that_graph():
    with capturing() as first:
        x = numbers()
    with capturing() as second:
        y = x + 1
    del x
    first.replay(), second.replay()
    assert y.tolist() == [1, 2, 3, 4]
    first.reset()
    with pytest.raises(RuntimeError, match="has been freed"):
        second.replay()


HOST_ACCESS = {
    "item": lambda x: x[0].item(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "host indices": lambda x: x[torch.tensor([0, 1])],
    "to host": lambda x: x.cpu(),
    "from python": lambda x: torch.tensor(1.0, device=DEVICE),
    "from pageable": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "to pageable": lambda x: torch.ones(4).copy_(x, non_blocking=True),
    "blocking from pinned": lambda x: x.copy_(torch.ones(4).pin_memory()),
    "to another device": lambda x: x.to("sim:2"),
    "from another device": lambda x: x.copy_(torch.ones(4, device="sim:2")),
    "device": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: current().synchronize(),
    "event": lambda x: current().record_event().synchronize(),
    "query stream": lambda x: current().query(),
    "query event": lambda x: current().record_event().query(),
    "fill by a tensor": lambda x: x.masked_fill(x > 1, x[0]),
    "put a host scalar": lambda x: x.index_put_((x.long(),), torch.tensor(1.0)),
    "eigh": lambda x: torch.linalg.eigh(x.view(2, 2)),
    "inverse": lambda x: x.view(2, 2).inverse(),
    "own generator": lambda x: x.normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("case", HOST_ACCESS)
def test_what_a_graph_cannot_hold_raises_and_invalidates_the_capture(sim, case):
    x, stream = numbers(), new_stream()
    with invalidated(stream=stream):
        with pytest.raises(RuntimeError, match=REFUSED):
            HOST_ACCESS[case](x)
        with pytest.raises(RuntimeError, match="previous error"):
            x + 1
    assert sim.captures() == 0 and sim.live()[1] == 16
    with capturing(stream) as graph:
        y = x + 1
    graph.replay()
    assert y.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
@pytest.mark.parametrize("thread", ["own", "other"])
def test_the_error_mode_says_who_may_wait_for_other_streams(mode, thread):
    x, elsewhere = numbers(), torch.ones((), device="sim:2")
    read = elsewhere.item if thread == "own" else lambda: on_thread(elsewhere.item)
    if mode == "global" or (mode, thread) == ("thread_local", "own"):
        with invalidated(capture_error_mode=mode), pytest.raises(RuntimeError, match="capture_error_mode"):
            read()
    else:
        with capturing(capture_error_mode=mode):
            x.add_(read())


def test_dropping_a_graph_invalidates_a_capture_unless_it_was_written_off(sim):
    graphs = []
    for _ in range(3):
        with capturing() as graph:
            numbers()
        graphs.append(graph)
    with pytest.raises(RuntimeError, match="another graph was reset or destroyed"), capturing():
        del graphs[0]
    with capturing(capture_error_mode="relaxed") as relaxed:
        numbers(), graphs[0].reset()
    sim.write_off()
    with capturing() as later:
        numbers(), graphs[1].reset()
    assert relaxed.kernels == later.kernels == 1


def test_no_thread_may_wait_for_a_device_that_is_capturing():
    with invalidated(capture_error_mode="relaxed"), pytest.raises(RuntimeError, match=REFUSED):
        on_thread(lambda: torch.accelerator.synchronize(1))


def test_pinned_memory_is_copied_at_each_replay(sim):
    source, target = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory()
    with capturing() as graph:
        target.copy_(source.to(DEVICE, non_blocking=True) + 1, non_blocking=True)
    assert not target.any() and sim.moved() == {}
    source.fill_(2)
    graph.replay()
    assert target.tolist() == [3] * 4 and sim.moved() == {"cpu->sim:1": 16, "sim:1->cpu": 16}
    del source
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_the_generators_state_is_out_of_reach_during_capture():
    state = torch.sim.get_rng_state()
    with capturing():
        numbers()
        for access in torch.sim.get_rng_state, lambda: torch.sim.set_rng_state(state), lambda: torch.manual_seed(0):
            with pytest.raises(RuntimeError, match=REFUSED):
                access()


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_dependency_gives_a_wrong_number_at_every_replay(waits):
    x = numbers()
    with capturing() as graph:
        side, doubled = forked(), x * 2
        if waits:
            side.wait_stream(current())
        with side:
            y = (kept := [x + 1, x + 2, x + 3])[-1] + doubled
        current().wait_stream(side)
    for _ in range(4):
        x.add_(1)
        graph.replay()
        assert torch.equal(y, kept[-1] + 2 * x) == waits


@pytest.mark.parametrize("recorded", [True, False])
def test_early_reuse_across_streams_gives_a_wrong_number(recorded):
    x = numbers()
    with capturing() as graph:
        doubled = x * 2
        with (side := forked()):
            y = doubled + 1
        if recorded:
            doubled.record_stream(side)
        del doubled
        x.neg()
        current().wait_stream(side)
    graph.replay()
    assert y.tolist() == ([1, 3, 5, 7] if recorded else [1, 0, -1, -2])


def test_the_order_varies_between_replays_and_repeats_between_graphs():
    def outcomes():
        x = numbers(1)
        with capturing() as graph:
            for digit, side in enumerate(sides := [forked() for _ in range(3)], 1):
                with side:
                    torch.add(torch.tensor(digit), x, alpha=10, out=x)
            for side in sides:
                current().wait_stream(side)
        return [(x.zero_(), graph.replay(), x.item())[-1] for _ in range(6)]

    found = outcomes()
    assert len(set(found)) > 1 and 123 not in found and found == outcomes()


def test_random_kernels_on_several_streams_draw_as_eager_code_does():
    x = numbers(32)
    draws = [F.dropout, torch.poisson, torch.randn_like, lambda x: F.rrelu(x - 9, training=True), torch.rand_like]

    def step():
        results, sides = [], [forked() for _ in draws]
        for draw, side in zip(draws, sides, strict=True):
            with side:
                results.append(draw(x + 1))
            current().wait_stream(side)
        return results

    with capturing() as graph:
        results = step()
    for _ in range(4):
        x.add_(1)
        with torch.random.fork_rng(devices=[]):
            expected, state = step(), torch.get_rng_state()
        graph.replay()
        assert_equal(results, expected)
        assert torch.equal(torch.get_rng_state(), state)


class OnStreams(TorchDispatchMode):
    """Runs each operator on the next of three streams, after the one before it."""

    def __init__(self):
        super().__init__()
        self.streams, self.calls = [new_stream() for _ in range(3)], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outer, stream = current(), self.streams[self.calls % 3]
        stream.wait_stream(outer)
        with stream:
            result = operator(*args, **kwargs or {})
        outer.wait_stream(stream)
        self.calls += 1
        return result


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Tokens(nn.Sequential):
    def forward(self, ids):
        return F.cross_entropy(super().forward(ids).flatten(0, 1), ids.flatten())


def convolutional():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2))


def images():
    return torch.randn(3, 2, 6, 6)


MODELS = {
    "convolution": (convolutional, images),
    "lstm": (lambda: Recurrent(4, 3, 2, dropout=0.3), lambda: torch.randn(3, 2, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8), lambda: torch.randn(3, 2, 4)),
    "embedding": (lambda: Tokens(nn.Embedding(5, 4), nn.Linear(4, 5)), lambda: torch.randint(5, (3, 2))),
}


def training_step(module, x, autocast=False):
    with torch.autocast("sim", torch.bfloat16, enabled=autocast, cache_enabled=False):
        output = module(x)
    return output.detach(), torch.autograd.grad(output.square().sum(), list(module.parameters()))


def assert_replays_as_eager(replay, results, module, static, batches, **options):
    reference = copy.deepcopy(module)
    for _ in range(3):
        static.copy_(batches())
        with torch.random.fork_rng(devices=[]):
            expected, state = training_step(reference, static, **options), torch.get_rng_state()
        replay()
        assert_equal((results, module.state_dict()), (expected, reference.state_dict()))
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("variant", ["plain", "autocast", "dispatch mode"])
@pytest.mark.parametrize("model", MODELS)
def test_a_whole_step_replays_as_eager(model, variant):
    build, batches = MODELS[model]
    module, x, autocast = build().to(DEVICE), batches().to(DEVICE), variant == "autocast"
    with capturing() as graph, OnStreams() if variant == "dispatch mode" else contextlib.nullcontext():
        results = training_step(module, x, autocast)
    assert_replays_as_eager(graph.replay, results, module, x, batches, autocast=autocast)


def test_compiled_code_replays_as_eager():
    module, x = convolutional().to(DEVICE), images().to(DEVICE)
    compiled = torch.compile(module, backend="aot_eager")
    with (stream := new_stream()):
        training_step(compiled, x)
    with capturing(stream) as graph:
        results = training_step(compiled, x)
    assert_replays_as_eager(graph.replay, results, module, x, images)


def test_backward_is_captured_on_autograds_thread_before_forward_is_replayed():
    module, x, stream, backward = convolutional().to(DEVICE), images().to(DEVICE), new_stream(), {}
    with capturing(stream) as forward:
        output = module(x)
        loss = output.square().sum()

    class Captures(torch.autograd.Function):
        @staticmethod
        def forward(context, anchor):
            return anchor.clone()

        @staticmethod
        def backward(context, gradient):
            with capturing(stream, pool=forward.pool()) as graph:
                gradients = torch.autograd.grad(loss, list(module.parameters()))
            backward.update(graph=graph, gradients=gradients, thread=threading.current_thread())
            return gradient

    Captures.apply(numbers(1).requires_grad_()).backward()
    assert backward["thread"] is not threading.current_thread()
    results = output.detach(), backward["gradients"]
    assert_replays_as_eager(lambda: (forward.replay(), backward["graph"].replay()), results, module, x, images)


def test_list_operators_and_a_fused_optimizer_replay_as_eager():
    def run(replayed):
        weights, gradients = [numbers(), numbers(3)], [numbers() + 1, numbers(3) - 1]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9, fused=True)

        def step():
            torch._foreach_copy_([weight.grad for weight in weights], torch._foreach_mul(gradients, weights))
            optimizer.step()

        step()
        if replayed:
            with capturing() as graph:
                step()
        for _ in range(2):
            (graph.replay if replayed else step)()
        return weights

    assert_equal(run(replayed=True), run(replayed=False))


def test_replay_is_out_of_sight_of_modes_and_autocast():
    x = numbers().view(2, 2)
    with capturing() as graph:
        y = x @ x
    with torch.inference_mode(), torch.autocast("cpu"), OnStreams() as mode:
        graph.replay()
    assert y.tolist() == [[2, 3], [6, 11]] and not mode.calls
