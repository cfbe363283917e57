"""A graph is an ordinary module to DDP, FSDP2, Lightning, Accelerate and ONNX. Each is held against plain PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import graphmod as gm
from tests.ranks.support import on_ranks
from tests.support import Function, assert_close


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 4), nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
        self.own, self.head = Function(torch.sin), nn.Linear(8, 2)
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, a, b):
        left = self.left(a) * self.gain
        joined = torch.cat([self.own(left), left + self.right(b)], 1)
        return self.head(joined.view(joined.size(0), -1))


def declared(plain, devices=None):
    a, b = gm.Input(6, name="a"), gm.Input(3, name="b")
    left = (a >> (gm.DataParallelTable(plain.left, devices) if devices else plain.left)) * plain.gain
    joined = [left >> plain.own, left + (b >> plain.right)] >> gm.JoinTable(1)
    return gm.Graph([a, b], joined.view(joined.size(0), -1) >> plain.head)


KINDS = {
    "declared": declared,
    "with a table": lambda plain: declared(plain, ["cpu", "cpu"]),
    "imported": lambda plain: gm.from_module(plain, batches()[0][:2]),
}


def batches():
    generator = torch.Generator().manual_seed(2)
    return [tuple(torch.randn(8, width, generator=generator) for width in (6, 3, 2)) for _ in range(3)]


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(model, optimizer=None, rows=slice(None), backward=torch.Tensor.backward):
    optimizer = optimizer or optimizer_for(model)
    for a, b, target in batches():
        optimizer.zero_grad()
        backward(F.mse_loss(model(a[rows], b[rows]), target[rows]))
        optimizer.step()
    return model


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def under_ddp(kind):
    plain = Plain()
    train(nn.parallel.DistributedDataParallel(KINDS[kind](plain)), rows=own_rows())
    return plain.state_dict()


def under_accelerate(kind):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    plain = Plain()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}.items():
            patch.setenv(name, str(value))
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(graph := KINDS[kind](plain), optimizer_for(graph))
        assert isinstance(model, nn.parallel.DistributedDataParallel) and accelerator.unwrap_model(model) is graph
        train(model, optimizer, own_rows(), accelerator.backward)
        AcceleratorState._reset_state(True)
    return plain.state_dict()


def under_fsdp(kind, by_layer):
    plain, mesh = Plain(), init_device_mesh("cpu", (2,))
    graph = KINDS[kind](plain)
    before = dict(graph.named_parameters())
    graph(*batches()[0][:2])  # What was generated for plain layers must not outlive their sharding.
    for module in [plain.left, plain.head] * by_layer + [graph]:
        fully_shard(module, mesh=mesh)
    after = dict(train(graph, rows=own_rows()).named_parameters())
    assert all(after[key].to_local().numel() * 2 == weight.numel() for key, weight in before.items())
    return [weight.full_tensor().detach() for weight in after.values()]


def trained_alone():
    with torch.random.fork_rng([]):
        return train(Plain())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("wrapper", [under_ddp, under_accelerate])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_under_ddp_and_accelerate(kind, wrapper):
    expected = trained_alone().state_dict()
    for state in on_ranks(2, wrapper, kind):
        assert_close(state, expected)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_under_fsdp2(kind, by_layer):
    expected = [weight.detach() for weight in KINDS[kind](trained_alone()).parameters()]
    torch.manual_seed(0)
    for weights in on_ranks(2, under_fsdp, kind, by_layer):
        assert_close(weights, expected)


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_under_lightning_and_loads_from_its_checkpoint(kind, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.graph = KINDS[kind](plain := Plain())
            self.plain = (plain,)

        def training_step(self, batch):
            return F.mse_loss(self.graph(*batch[:2]), batch[2])

        validation_step = training_step

        def configure_optimizers(self):
            return optimizer_for(self)

    expected, task = trained_alone().state_dict(), Task()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **options)
    loader = torch.utils.data.DataLoader(batches(), batch_size=None)
    trainer.fit(task, loader, loader)
    assert_close(task.plain[0].state_dict(), expected)
    trainer.save_checkpoint(tmp_path / "task.ckpt")
    assert_close(Task.load_from_checkpoint(tmp_path / "task.ckpt", "cpu").plain[0].state_dict(), expected)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_it_exports_to_onnx_with_a_free_batch_size(kind, tmp_path):
    import onnxruntime

    reference = copy.deepcopy(plain := Plain())
    example = batches()[0][:2]
    graph, path = KINDS[kind](plain).eval(), tmp_path / "graph.onnx"
    torch.onnx.export(graph, example, path, input_names=["a", "b"], dynamic_shapes=[({0: "batch"}, {0: "batch"})])
    a, b = torch.randn(5, 6), torch.randn(5, 3)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"a": a.numpy(), "b": b.numpy()})
    assert_close(torch.from_numpy(output), reference(a, b).detach(), 1e-5)
