"""The simulated devices catch what a GPU would, and compute what the CPU does."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests import simdev


@pytest.mark.parametrize("other", ["sim:1", "cpu"])
def test_mixing_devices_raises(sim, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="sim:0") + torch.ones(2, device=other)


def test_cpu_scalars_and_indices_are_accepted(sim):
    result = torch.arange(3.0, device="sim:1")[torch.tensor([2, 0])] * torch.tensor(2.0)
    assert str(result.device) == "sim:1"
    assert result.tolist() == [4, 0]


def test_bytes_are_counted(sim):
    before = sim.live()
    kept = torch.ones(10).to("sim:0").to("sim:1")
    kept.cpu()
    assert sim.moved() == {"cpu->sim:0": 40, "sim:0->sim:1": 40, "sim:1->cpu": 40}
    assert [now - then for now, then in zip(sim.live(), before, strict=True)] == [0, 40, 0, 0]
    assert [peak - then for peak, then in zip(sim.peaks(), before, strict=True)] == [40, 40, 0, 0]
    sim.reset()
    assert sim.moved() == {}
    assert sim.peaks() == sim.live()


def test_copies_are_counted_on_each_link(sim):
    x = torch.ones(4).to("sim:0")
    x.to("sim:1"), x[:1].to("sim:1"), x[:0].to("sim:2"), x.clone()
    assert sim.copies() == {"cpu->sim:0": 1, "sim:0->sim:1": 2}
    sim.reset()
    assert sim.copies() == {}


def test_a_copy_is_on_a_side_stream_if_its_sources_stream_is(sim):
    x = torch.ones(4, device="sim:0")
    x.to("sim:1")
    with torch.Stream("sim:1"):
        x.to("sim:1")
        torch.ones(4).to("sim:1")
    with torch.Stream("sim:0"):
        x.to("sim:1")
    assert sim.copies() == {"cpu->sim:1": 1, "sim:0->sim:1": 3}
    assert sim.copies(side_streams=True) == {"cpu->sim:1": 1, "sim:0->sim:1": 1}
    sim.reset()
    assert sim.copies(side_streams=True) == {}


def test_streams_are_ordered_without_the_host_waiting(sim):
    x = torch.ones(4, device="sim:0", requires_grad=True)
    sending, receiving = torch.Stream("sim:0"), torch.Stream(torch.device("sim:1"))
    doubled = 2 * x
    sending.wait_stream(torch.accelerator.current_stream(0))
    with sending, receiving:
        y = doubled.to("sim:1", non_blocking=True)
    doubled.record_stream(sending)
    torch.accelerator.current_stream(1).wait_event(arrived := receiving.record_event())
    y.record_stream(torch.accelerator.current_stream(1))
    y.sum().backward()
    assert arrived.query() and sim.host_waits() == 0
    assert sim.copies(side_streams=True) == {"sim:0->sim:1": 1, "sim:1->sim:0": 1}
    assert x.grad.tolist() == [2, 2, 2, 2]


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "allclose": lambda x: torch.allclose(x, x),
    "nonzero": lambda x: x.nonzero(),
    "masked_select": lambda x: x.masked_select(x > 1),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "read by mask": lambda x: x[x > 1],
    "write by mask": lambda x: x.index_put_((x > 1,), x[:2] + 1),
    "read by host indices": lambda x: x[torch.tensor([0, 1])],
    "write by host indices": lambda x: x.index_put_((torch.tensor([0, 1]),), x[:2] + 1),
    "to host": lambda x: x.cpu(),
    "from host": lambda x: x.copy_(torch.arange(4)),
    "from pinned host": lambda x: torch.ones(4).pin_memory().to(x.device),
    "from python": lambda x: torch.tensor(1.0, device=x.device),
    "device": lambda x: torch.accelerator.synchronize(x.device),
    "stream": lambda x: torch.Stream(x.device).synchronize(),
    "event": lambda x: torch.Stream(x.device).record_event().synchronize(),
}
NO_WAITS = {
    "arithmetic": lambda x: torch.where(x > 1, x * torch.tensor(2), 0).sum(),
    "fill": lambda x: torch.full((), 2.0, device=x.device),
    "read by indices": lambda x: x[x],
    "write by indices": lambda x: x.index_put_((x.clone(),), x + 1),
    "sized repeat_interleave": lambda x: x.repeat_interleave(x, output_size=6),
    "between devices": lambda x: x.to("sim:2"),
    "to host": lambda x: x.to("cpu", non_blocking=True),
    "from host": lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True),
    "nothing to copy": lambda x: x[:0].cpu(),
    "host's own item": lambda x: torch.ones(()).item(),
}


@pytest.mark.parametrize("case", WAITS)
def test_what_makes_a_cuda_host_wait_counts_once(sim, case):
    WAITS[case](torch.arange(4, device="sim:1"))
    assert sim.host_waits() == 1, sim.host_wait_causes()


@pytest.mark.parametrize("case", NO_WAITS)
def test_what_cuda_only_queues_is_no_wait(sim, case):
    NO_WAITS[case](torch.arange(4, device="sim:1"))
    assert sim.host_wait_causes() == {}


def test_waits_on_every_thread_are_named_until_reset(sim):
    x = torch.ones(2, device="sim:0")
    (thread := threading.Thread(target=x.nonzero)).start()
    thread.join()
    x.cpu(), x.cpu()
    assert sim.host_wait_causes() == {"aten::nonzero": 1, "copy to host": 2}
    sim.reset()
    assert sim.host_waits() == 0


@pytest.mark.parametrize(("implementation", "scalers_reads"), [("foreach", 1), ("fused", 0)])
def test_a_plain_training_step_waits_only_for_the_scaler(sim, implementation, scalers_reads):
    layers = nn.Embedding(5, 8), encoder(), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(32, 5)
    module, ids = nn.Sequential(*layers).to("sim:1"), torch.randint(5, (3, 4), device="sim:1")
    optimizer = torch.optim.AdamW(module.parameters(), **{implementation: True})
    scaler = torch.amp.GradScaler("sim")
    for _ in range(2):
        sim.reset()
        scaler.scale(nn.functional.cross_entropy(module(ids), ids[:, 0])).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert sim.host_waits() == scalers_reads, sim.host_wait_causes()


def test_pinned_memory_is_told_from_ordinary_memory(sim):
    ordinary = torch.arange(4.0)
    pinned = ordinary.pin_memory()
    assert pinned.is_pinned() and pinned[2:].is_pinned() and torch.empty(2, pin_memory=True).is_pinned()
    assert not ordinary.is_pinned() and not pinned.clone().is_pinned()
    assert torch.equal(pinned, ordinary)


def test_a_tensor_that_is_written_off_counts_neither_alive_nor_freed(sim):
    old = torch.ones(10, device="sim:1")
    sim.write_off()
    new = old[:3].clone()
    assert sim.live() == sim.peaks() == [0, 12, 0, 0]
    del old
    assert sim.live() == [0, 12, 0, 0] and new.tolist() == [1, 1, 1]


def test_capacity_limits_the_given_devices_while_active(sim):
    with sim.capacity(sim.live()[3] + 400, ["sim:3"]):
        torch.empty(100, device="sim:3")
        torch.empty(101, device="sim:2")
        with pytest.raises(torch.OutOfMemoryError, match="sim:3"):
            torch.empty(101, device="sim:3")
    torch.empty(101, device="sim:3")


def test_broken_link_zeroes_direct_copies_in_one_direction(sim):
    first, second = torch.ones(1, device="sim:0"), torch.ones(1, device="sim:1")
    with sim.broken_link(0, 1):
        assert first.to("sim:1").item() == 0
        assert first.cpu().to("sim:1").item() == 1
        assert second.to("sim:0").item() == 1
    assert first.to("sim:1").item() == 1


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)


def call(module, x):
    return module(x)


def call_recurrent(module, x):
    return module(x)[0]


def call_packed(module, x):
    return module(pack_padded_sequence(x, [3, 5, 2], batch_first=True, enforce_sorted=False))[0].data


def call_attention(module, x):
    return nn.functional.scaled_dot_product_attention(module(x), x, x, is_causal=True)


def call_spectrum(module, x):
    spectrum = torch.stft(module(x).flatten(1), 8, window=torch.hann_window(8, device=x.device), return_complex=True)
    return (spectrum * spectrum.conj().exp()).abs()


def call_checkpointed(module, x):
    return checkpoint(module, x, use_reentrant=False)


CASES = {
    "convolution": (lambda: nn.Conv1d(5, 2, 3), call),
    "batch norm": (lambda: nn.BatchNorm1d(5), call),
    "transformer": (encoder, call),
    "lstm": (lambda: nn.LSTM(8, 4), call_recurrent),
    "gru": (lambda: nn.GRU(8, 4), call_recurrent),
    "packed lstm": (lambda: nn.LSTM(8, 4, bidirectional=True), call_packed),
    "packed gru": (lambda: nn.GRU(8, 4, bias=False), call_packed),
    "attention": (lambda: nn.Linear(8, 8), call_attention),
    "spectrum": (lambda: nn.Linear(8, 8), call_spectrum),
    "checkpoint": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout()), call_checkpointed),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_buffers_equal_the_cpus(sim, float64, case):
    build, forward = CASES[case]

    def run(device):
        torch.manual_seed(0)
        module, x = build().to(device), torch.randn(3, 5, 8, requires_grad=True)
        output = forward(module, x.to(device))
        assert str(output.device) == device
        output.backward(torch.randn(output.shape).to(device))
        return output, x.grad, [parameter.grad for parameter in module.parameters()], list(module.buffers())

    assert_close(run("sim:2"), run("cpu"), check_device=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_transformer_inference_equals_the_cpus(sim, padded):
    module, x = encoder().eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    def run(device):
        return module.to(device)(x.to(device), src_key_padding_mask=padding.to(device) if padded else None)

    assert_close(run("sim:1").cpu(), run("cpu"))


def test_lazy_views_keep_their_values_between_devices(sim):
    x = torch.randn(4, dtype=torch.complex64)
    view = x.to("sim:0").conj()
    assert_close(view.to("sim:1").cpu(), x.conj())
    assert_close(view.imag.to("sim:1").cpu(), -x.imag)


def test_moving_a_module_keeps_its_parameters(sim):
    module = nn.Linear(2, 2)
    weight = module.weight
    assert module.to("sim:0").to("sim:1").cpu().weight is weight


@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_scaled_adam_steps_equal_the_cpus(sim, implementation):
    def run(device):
        torch.manual_seed(0)
        module = nn.Linear(4, 2).to(device)
        optimizer = torch.optim.Adam(module.parameters(), lr=0.1, **{implementation: True})
        scaler = torch.amp.GradScaler(torch.device(device).type)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(module(torch.randn(3, 4).to(device)).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return list(module.parameters()), scaler.get_scale()

    assert_close(run("sim:1"), run("cpu"), check_device=False)


def test_autocast_picks_cudas_dtypes(sim):
    module = nn.Linear(4, 2).to("sim:1")
    with torch.autocast("sim", torch.bfloat16):
        logits = module(torch.randn(3, 4, device="sim:1"))
        scores = logits.softmax(1)
    scores[:, 0].sum().backward()
    assert (logits.dtype, scores.dtype, module.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_current_device_and_stream_are_tracked(sim):
    stream = torch.Stream("sim:2")
    with torch.accelerator.device_index(2), stream:
        assert str(torch.ones(1, device="sim").device) == "sim:2"
        assert torch.accelerator.current_stream() == stream
    assert torch.accelerator.current_device_index() == 0
    assert torch.accelerator.current_stream(2) != stream


def test_data_parallel_runs_as_a_baseline(sim):
    sim.shim_data_parallel()
    reference, x = nn.Linear(4, 2), torch.randn(8, 4)
    parallel = nn.DataParallel(copy.deepcopy(reference).to("sim:0"))
    reference(x).square().sum().backward()
    parallel(x).square().sum().backward()
    assert "sim:0->sim:3" in sim.moved()
    assert_close([p.grad.cpu() for p in parallel.parameters()], [p.grad for p in reference.parameters()])


def test_a_missing_compiler_is_reported_as_unavailable(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(simdev.Unavailable, match="absent was not found"):
        simdev.build.built_library(4)


def test_a_failed_compilation_is_an_error_and_caches_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="failed to compile") as raised:
        simdev.build.built_library(4)
    assert not isinstance(raised.value, simdev.Unavailable)
    assert not list(tmp_path.rglob("*.so"))
