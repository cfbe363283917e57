"""Tensor and sequence parallelism on real ranks, against plain PyTorch."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from tests.groups.models import GPT, HUGGING_FACE, WORDS, hugging_face, token_loss, tokens
from tests.ranks import traffic
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, everyones
from tests.support import Function, assert_cannot_deadlock, assert_close
from tests.sweeps import LONG

KINDS = ["tensor", "sequence", "tensor+sequence"]


def placed(module, mesh, *example, dtype=torch.float64, **options):
    twin = copy.deepcopy(module.to(dtype))
    return gm.parallelize(module, example or None, mesh=mesh, costs="estimate", **options), twin


def arithmetic(action):
    with FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


def activations(module, action):
    saved, weights = {}, {piece_of(each).untyped_storage().data_ptr() for each in module.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        action()
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def exchanges(action):
    """The collectives of a steady step."""
    action()
    with traffic.recorded() as seen:
        action()
    return len(seen.data)


def one_row(kind):
    x = tokens(1, 64)
    model, twin = placed(GPT(16), {kind: 2}, x, loss=token_loss)
    assert_same_step(model, twin, x, target=x)
    assert_same_call(model, twin, tokens(2, 7))
    assert_cannot_deadlock(model)
    assert gm.verify(model, x, target=x).ok
    ours, theirs = (lambda: model.step(x, target=x)), (lambda: token_loss(twin(x), x).backward())
    held = sum(piece_of(each).numel() for each in model.blocks.parameters()) / sum(
        map(torch.numel, twin.blocks.parameters())
    )
    return arithmetic(ours) / arithmetic(theirs), activations(model, ours) / activations(twin, theirs), held


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_share_the_work_on_one_row(kind):
    for work, kept, held in on_ranks(2, one_row, kind):
        assert work < 0.52
        assert kept < (0.7 if kind == "tensor" else 0.6)
        assert held == 1 if kind == "sequence" else held < 0.52


def collectives_of_a_block():
    x, counts = tokens(), []
    for layers in (1, 2):
        model, _ = placed(GPT(layers=layers), {"tensor": 2}, x, loss=token_loss)
        counts.append(exchanges(lambda model=model: model.step(x, target=x)))
    return counts[1] - counts[0]


def test_attention_and_the_mlp_each_cost_one_collective_each_way():
    assert on_ranks(2, collectives_of_a_block) == [4, 4]


def largest_message():
    x, sizes, real = tokens(1, 12), [], dist.all_to_all_single
    model, twin = placed(nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, 600)), {"tensor": 2}, x, loss=token_loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda out, *a, **k: sizes.append(out.numel()) or real(out, *a, **k))
        loss = model.step(x, target=x * 16)
    (expected := token_loss(twin(x), x * 16)).backward()
    assert_close(loss, expected.detach())
    assert_same_state(model, twin)
    return max(sizes), list(piece_of(model.module[1].weight).shape)


def test_the_logits_are_never_gathered():
    for largest, shape in on_ranks(2, largest_message):
        assert largest <= 12 * 4 and shape == [300, 4]


def a_hugging_face_model(name, kinds):
    x = tokens(2, 7).clamp(min=3)
    given = {
        "input_ids": x,
        "attention_mask": torch.arange(7) < torch.tensor([[7], [5]]),
        "labels": x.where(x > 9, -100),
    }
    shares = []
    for kind in kinds:
        dtype = torch.float32 if name == "t5" else torch.float64  # In float64, its blocks do not open.
        model, twin = placed(hugging_face(name), {kind: 2}, dtype=dtype, example_kwargs=given)
        plain = arithmetic(lambda twin=twin: twin(**given).loss.backward())
        shares.append(arithmetic(lambda model=model: model(**given).loss.backward()) / plain)
        assert_same_state(model, twin, 1e-5 if name == "t5" else 1e-6)  # All compute the loss in float32.
    return shares


@pytest.mark.parametrize("name", HUGGING_FACE if LONG else ["llama, three key heads", "gpt2"])
def test_hugging_face_models_are_divided(name):
    for shares in zip(*on_ranks(2, a_hugging_face_model, name, KINDS if LONG else KINDS[2:], timeout=180), strict=True):
        assert sum(shares) < 1.1 and max(shares) < 0.67


def on_a_mesh(mesh, options, recompute):
    x = tokens(5, 6)
    plan = gm.plan(module := GPT(heads=3).double(), (x,), mesh=mesh, loss=token_loss, costs="estimate", **options)
    if recompute:
        spans = [
            dataclasses.replace(node, span=int(node.name[7])) if node.name[:7] == "blocks." else node
            for node in plan.nodes
        ]
        plan = dataclasses.replace(plan, nodes=tuple(spans))
    twin, model = copy.deepcopy(module), gm.parallelize(module, (x,), plan=plan)
    with traffic.recorded() as seen:
        for rows in (x, x, x[:1]):
            assert_same_step(model, twin, rows, target=rows.where(rows > 5, -100))
        assert_same_call(model, twin, x)
    seen.assert_cannot_deadlock()
    return arithmetic(lambda: model.step(x, target=x)) / arithmetic(lambda: token_loss(twin(x), x).backward())


MESHES = [
    ({"shard": 2, "tensor+sequence": 2}, {}, True),
    ({"pipeline": 2, "tensor+sequence": 2}, {"microbatches": 2}, False),
    ({"replicate": 2, "tensor": 2}, {}, False),
    ({"shard": 2, "sequence": 2}, {}, False),
    ({"pipeline": 2, "tensor": 2}, {"microbatches": 4, "schedule": "zero-bubble"}, False),
]


@pytest.mark.parametrize(("mesh", "options", "recompute"), MESHES if LONG else MESHES[:1])
@pytest.mark.long
def test_groups_combine_with_the_other_axes(mesh, options, recompute):
    shares = on_ranks(4, on_a_mesh, mesh, options, recompute, timeout=180)
    assert min(shares) > 0.1 and max(shares) < 0.5


def with_dropout(kind):
    """The loss is linear in the last weight, with the masks as its coefficients."""
    net = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout(), nn.LayerNorm(64))
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    model, _ = placed(net, {kind: 2}, x)
    torch.manual_seed(dist.get_rank())

    def loss():
        torch.manual_seed(dist.get_rank())
        return (model(x) * torch.linspace(-1, 1, 64)).square().sum()

    loss().backward()
    direction = torch.linspace(-1, 1, 256, dtype=torch.float64).view(64, 4)
    predicted, values = (net[0].weight.grad * direction).sum().item(), []
    for step in (1e-6, -2e-6):
        with torch.no_grad():
            net[0].weight.add_(step * direction)
        values.append(loss().item())
    kept = model.run(x).value("1") != 0
    assert not torch.equal(kept[:, :4], kept[:, 4:]) and not torch.equal(kept[..., :32], kept[..., 32:])
    return predicted, (values[0] - values[1]) / 2e-6


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_has_one_mask_for_a_replicated_value_however_the_ranks_are_seeded(kind):
    first, second = on_ranks(2, with_dropout, kind)
    assert first == second and first[0] == pytest.approx(first[1], rel=1e-5)


class Steep(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.sign())


def own_backward():
    net = nn.Sequential(nn.Linear(4, 4), Function(Steep.apply), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model, twin = placed(net, {"tensor": 2}, x := torch.randn(1, 6, 4, dtype=torch.float64))
    assert_same_call(model, twin, x)
    return list(piece_of(net[2].weight).shape)


def test_a_backward_that_is_not_linear_sees_the_whole_gradient():
    assert on_ranks(2, own_backward) == [[4, 4]] * 2


def under_autocast():
    x, net = tokens(), GPT()
    twin, model = (
        copy.deepcopy(net),
        gm.parallelize(net, (x,), mesh={"tensor+sequence": 2}, loss=token_loss, costs="estimate"),
    )
    with torch.autocast("cpu", torch.bfloat16):
        loss, output = model.step(x, target=x, return_output=True)
        (expected := token_loss(logits := twin(x), x)).backward()
    assert_close((loss, output), (expected.detach(), logits.detach()), 3e-2)
    assert_same_state(model, twin, 3e-2)


def test_autocast_gives_the_dtypes_of_one_device():
    on_ranks(2, under_autocast)


def fragile(x):
    if dist.get_rank() == 3 and torch.is_grad_enabled() and not x.is_meta and FAILING:
        raise ValueError("only here")
    return x.tanh()


FAILING = []


def failing_on_one_rank():
    net = nn.Sequential(
        *[nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)], Function(fragile), nn.Linear(4, 8), nn.Linear(8, 4)
    )
    x = torch.randn(4, 3, 4, dtype=torch.float64)
    model, twin = placed(net, {"replicate": 2, "tensor": 2}, x, loss=functional.mse_loss)
    FAILING.append(True)
    with pytest.raises(Exception, match="only here"):
        model.step(x, target=x)
    FAILING.clear()
    assert_same_step(model, twin, x, target=x)


def test_an_error_on_one_rank_reaches_all_and_leaves_the_model_as_it_was():
    on_ranks(4, failing_on_one_rank)


def resumed(folder):
    x, logs = tokens(4, 6), []
    twin = GPT(heads=3, layers=1).double()
    optimizers = [torch.optim.AdamW(twin.parameters(), eps=0.1)]
    for number, mesh in enumerate([{"tensor": 2}, {"sequence": 2}, {"shard": 2}, {"tensor+sequence": 2}]):
        model, _ = placed(GPT(heads=3, layers=1) if number else copy.deepcopy(twin), mesh, x, loss=token_loss)
        optimizer = torch.optim.AdamW(model.parameters(), eps=0.1)
        if number:
            gm.load_checkpoint(folder / str(number - 1), model, optimizer)
        ((batch, _),) = model.loader(torch.utils.data.TensorDataset(x, x), 4)
        twin.zero_grad()
        token_loss(twin(x), x).backward()
        logs.append(model.step(batch, target=batch).item())
        for each, own in ((model, optimizer), (twin, optimizers[0])):
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            own.step()
        assert_same_state(model, twin)
        gm.save_checkpoint(folder / str(number), model, optimizer)
    assert everyones(logs) == logs * 2


@pytest.mark.long
def test_a_checkpoint_resumes_under_another_parallelism(tmp_path):
    on_ranks(2, resumed, tmp_path, timeout=180)


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        weight = self.up.weight
        return self.down(self.up(x).tanh()) + weight.square().sum() / weight.shape[0]


def with_a_weight_as_an_operand():
    x, net = torch.randn(1, 6, 4, dtype=torch.float64), Penalised().double()
    model, twin = placed(net, {"tensor": 2}, x)
    assert_same_call(model, twin, x)
    assert piece_of(net.up.weight).shape == (4, 4)
    assert gm.verify(model, x).ok


def test_a_weight_that_other_nodes_compute_with_can_be_sliced():
    on_ranks(2, with_a_weight_as_an_operand)


def second_derivatives(mesh):
    x = torch.randn(3, 6, 4, dtype=torch.float64, requires_grad=True)
    model, twin = placed(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), mesh, x)
    for each in (model, twin):
        grads = torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()], create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize(("ranks", "mesh"), [(2, {"tensor": 2}), (4, {"replicate": 2, "tensor+sequence": 2})])
def test_a_gradient_penalty_goes_through_groups(ranks, mesh):
    on_ranks(ranks, second_derivatives, mesh)
