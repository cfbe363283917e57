"""BatchNorm, the standard losses and whole architectures stay split, and give one device's result."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.support import (
    Function,
    assert_close,
    assert_ran_whole,
    assert_same_call,
    assert_same_state,
    assert_wholly_split,
    latest_placements,
    parallel_pair,
)

pytestmark = pytest.mark.usefixtures("float64")

NORMS = {
    "1d": (lambda: nn.BatchNorm1d(3), (3,)),
    "1d over time": (lambda: nn.BatchNorm1d(3, momentum=0.5), (3, 4)),
    "2d": (lambda: nn.BatchNorm2d(3), (3, 2, 2)),
    "3d, cumulative": (lambda: nn.BatchNorm3d(3, momentum=None), (3, 2, 1, 2)),
    "no weights or statistics": (lambda: nn.BatchNorm1d(3, affine=False, track_running_stats=False), (3,)),
    "synchronised": (lambda: nn.SyncBatchNorm(3), (3, 2)),
}


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_uses_the_whole_batchs_statistics(name, nested, count, workers):
    make, shape = NORMS[name]
    module = Function(lambda self, x: self.norm(x.tanh()) + self.norm(x * 3), norm=make()) if nested else make()
    for weight in module.parameters():
        nn.init.normal_(weight)
    model, reference = parallel_pair(module, workers(count))
    for rows, training in ((4, True), (7, True), (7, True), (7, False)):
        assert_same_call(model.train(training), reference.train(training), torch.randn(rows, *shape) + 5)
        if count > 1:
            assert_wholly_split(model, count)


def test_batch_norm_in_float32_is_not_upset_by_a_large_mean(devices):
    model, reference = parallel_pair(nn.BatchNorm1d(3).float(), devices)
    x = (torch.randn(64, 3) + 1000).float()
    for each in (model, reference.double()):
        (each(x.to(each.weight.dtype)) ** 3).sum().backward()
    assert_close(model.weight.grad.double(), reference.weight.grad, 1e-3)


def test_per_shard_statistics_are_used_only_on_request(workers):
    norm = gm.per_shard_statistics(nn.BatchNorm1d(3))
    model, _ = parallel_pair(Function(lambda self, x: self.norm(x) * 2, norm=norm), workers(2))
    x = torch.randn(8, 3)
    first, second = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    assert_close(model(x), torch.cat([first(x[:4]), second(x[4:])]) * 2)
    assert_close(dict(norm.state_dict()), dict(first.state_dict()))
    assert_wholly_split(model, 2)


def classes():
    return torch.randint(5, (9,))


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


def class_weights():
    return torch.rand(5) + 0.5


# The loss, what to do to the [9, 5] output first, and the target.
LOSSES = {
    "cross entropy": (nn.CrossEntropyLoss, None, classes),
    "cross entropy, everything on": (
        lambda **k: nn.CrossEntropyLoss(class_weights(), ignore_index=1, label_smoothing=0.1, **k),
        None,
        classes,
    ),
    "cross entropy of probabilities": (
        lambda **k: nn.CrossEntropyLoss(class_weights(), **k),
        None,
        lambda: torch.rand(9, 5),
    ),
    "cross entropy of pixels": (
        nn.CrossEntropyLoss,
        lambda y: torch.stack([y, -y], 2),
        lambda: torch.randint(5, (9, 2)),
    ),
    "nll": (lambda **k: nn.NLLLoss(class_weights(), ignore_index=0, **k), lambda y: y.log_softmax(1), classes),
    "mse": (nn.MSELoss, None, lambda: torch.randn(9, 5)),
    "l1": (nn.L1Loss, None, lambda: torch.randn(9, 5)),
    "smooth l1": (nn.SmoothL1Loss, None, lambda: torch.randn(9, 5)),
    "huber": (nn.HuberLoss, None, lambda: torch.randn(9, 5)),
    "bce": (lambda **k: nn.BCELoss(class_weights(), **k), torch.sigmoid, lambda: torch.rand(9, 5)),
    "bce with logits": (
        lambda **k: nn.BCEWithLogitsLoss(pos_weight=class_weights(), **k),
        None,
        lambda: torch.rand(9, 5),
    ),
    "kl": (nn.KLDivLoss, lambda y: y.log_softmax(1), lambda: torch.rand(9, 5)),
    "poisson": (nn.PoissonNLLLoss, None, lambda: torch.rand(9, 5)),
    "soft margin": (lambda **k: lambda y, t: F.soft_margin_loss(y, t.double(), **k), None, lambda: signs(9, 5).long()),
    "hinge": (nn.HingeEmbeddingLoss, None, lambda: signs(9, 5)),
    "multi margin": (lambda **k: nn.MultiMarginLoss(weight=class_weights(), **k), None, classes),
    "multilabel margin": (nn.MultiLabelMarginLoss, None, lambda: torch.randint(-1, 5, (9, 5))),
    "multilabel soft margin": (nn.MultiLabelSoftMarginLoss, None, lambda: torch.rand(9, 5)),
    "gaussian": (lambda **k: lambda y, t: F.gaussian_nll_loss(y, t, y.exp(), **k), None, lambda: torch.rand(9, 5)),
    "ranking": (lambda **k: lambda y, t: F.margin_ranking_loss(y[:, 0], y[:, 1], t, **k), None, lambda: signs(9)),
    "cosine": (lambda **k: lambda y, t: F.cosine_embedding_loss(y, y.exp(), t, **k), None, lambda: signs(9)),
    "triplet": (lambda **k: lambda y, t: F.triplet_margin_loss(y, y.exp(), t, **k), None, lambda: torch.rand(9, 5)),
    "tokens": (
        lambda **k: lambda y, t: F.cross_entropy(y.flatten(0, 1), t.view(-1), ignore_index=2, **k),
        lambda y: torch.stack([y, -y], 1),
        lambda: torch.randint(5, (9, 2)),
    ),
    "ctc": (
        lambda **k: lambda y, t: F.ctc_loss(y, *t, **k),
        lambda y: torch.stack([y * step for step in range(6)]).log_softmax(2),
        lambda: (torch.randint(1, 5, (9, 2)), torch.randint(4, 7, (9,)), torch.randint(1, 3, (9,))),
    ),
}


def assert_same_step(model, reference, loss, x, target):
    ours = model.step(x, target=target)
    theirs = loss(reference(x), target)
    theirs.backward()
    assert_close(ours, theirs.detach())
    assert_same_state(model, reference)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_standard_losses_stay_on_the_shards(name, reduction, devices):
    make, prepare, target = LOSSES[name]
    loss = make(reduction=reduction)
    module = nn.Sequential(nn.Linear(3, 5), Function(prepare) if prepare else nn.Identity())
    if reduction == "none":
        with_loss = Function(lambda self, x, target: self.loss(self.inner(x), target), inner=module, loss=loss)
        model, reference = parallel_pair(with_loss, devices)
        assert_same_call(model, reference, torch.randn(9, 3), target())
    else:
        model, reference = parallel_pair(module, devices, loss=loss)
        assert_same_step(model, reference, loss, torch.randn(9, 3), target())
    assert_wholly_split(model, len(devices))


def test_kl_divergence_divides_by_the_whole_batch(devices):
    loss = nn.KLDivLoss(reduction="batchmean")
    model, reference = parallel_pair(nn.Sequential(nn.Linear(3, 5), nn.LogSoftmax(1)), devices, loss=loss)
    assert_same_step(model, reference, loss, torch.randn(9, 3), torch.rand(9, 5))
    assert_wholly_split(model, len(devices))


@pytest.mark.parametrize("weight", [None, torch.arange(1.0, 6.0, dtype=torch.float64)])
def test_shards_with_one_nine_and_no_valid_tokens(weight, workers):
    loss = nn.CrossEntropyLoss(weight)
    model, reference = parallel_pair(nn.Linear(3, 5), workers(3), loss=loss)
    target = torch.randint(5, (27,))
    target[1:9] = target[18:] = -100
    assert_same_step(model, reference, loss, torch.randn(27, 3), target)
    assert model.weight.grad.isfinite().all()
    assert_wholly_split(model, 3)
    assert_same_step(model, reference, loss, torch.randn(27, 3), torch.full((27,), -100))  # NaN, as on one device.


def test_any_other_loss_is_computed_on_gathered_values(devices):
    def contrastive(z, target):
        return F.cross_entropy(z @ z.T, target) + z.std()

    model, reference = parallel_pair(nn.Linear(3, 5), devices, loss=contrastive)
    assert_same_step(model, reference, contrastive, torch.randn(8, 3), torch.arange(8))
    assert_ran_whole(model)
    assert latest_placements(model)["linear"] == len(devices)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.down = (
            nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)) if stride > 1 else None
        )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.down is None else self.down(x)
        return self.relu(out)


def resnet():
    stem = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(*stem, Residual(4, 4, 1), Residual(4, 8, 2), *head)


@pytest.mark.parametrize("opaque", [False, True])
def test_a_resnet_runs_wholly_split(opaque, devices):
    module = Function(lambda self, x: self.net(x), net=resnet()) if opaque else resnet()
    model, reference = parallel_pair(module, devices, torch.randn(6, 3, 10, 10))
    assert {node.placement for node in model.plan.nodes} == {"split"}
    for training in (True, True, False):
        assert_same_call(model.train(training), reference.train(training), torch.randn(6, 3, 10, 10))
        assert_wholly_split(model, len(devices))


def encoder(batch_first, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first, **options)


@pytest.mark.parametrize("masks", ["none", "causal", "arbitrary", "padding", "for each head"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_encoder_runs_wholly_split(batch_first, masks, devices):
    model, reference = parallel_pair(encoder(batch_first), devices)
    options = {
        "none": {},
        "causal": {"mask": torch.ones(4, 4, dtype=torch.bool).triu(1)},
        "arbitrary": {"mask": torch.eye(4, dtype=torch.bool)},
        "padding": {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [1], [3], [2]])},
        "for each head": {"mask": torch.rand(8, 4, 4) * torch.eye(4) > 0.5, "is_causal": False},
    }[masks]
    for training in (True, False):
        assert_same_call(model.train(training), reference.train(training), torch.randn(4, 4, 8), **options)
        assert_wholly_split(model, len(devices))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padded_inference_with_a_transformer_encoder_gives_one_devices_zeros(devices):
    x, padding = torch.randn(4, 4, 8), torch.arange(4) >= torch.tensor([[4], [1], [3], [2]])
    model, reference = parallel_pair(encoder(True), devices, x)
    with torch.no_grad():
        assert_close(model.eval()(x, src_key_padding_mask=padding), reference.eval()(x, src_key_padding_mask=padding))
        assert_close(model(x), reference(x))
    assert_wholly_split(model, len(devices))


def test_a_whole_transformer_with_embeddings_runs_split(devices):
    def translate(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.core(self.words(source), self.words(target), tgt_mask=mask) @ self.words.weight.T

    core = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    model, reference = parallel_pair(Function(translate, words=nn.Embedding(11, 8, padding_idx=0), core=core), devices)
    assert_same_call(model, reference, torch.randint(11, (6, 5)), torch.randint(11, (6, 3)))
    assert_wholly_split(model, len(devices))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_an_rnn_splits_its_input_and_its_state_on_their_own_axes(kind, batch_first, workers):
    rnn = kind(3, 2, num_layers=2, batch_first=batch_first)
    model, reference = parallel_pair(copy.deepcopy(rnn), workers(2))
    table = gm.DataParallelTable(rnn, workers(2), dim=0 if batch_first else 1)
    state = (torch.randn(2, 2, 2), torch.randn(2, 2, 2)) if kind is nn.LSTM else torch.randn(2, 2, 2)
    for steps in (2, 5):
        x = torch.randn(2, steps, 3) if batch_first else torch.randn(steps, 2, 3)
        assert_same_call(model, reference, x, state)
        assert_close(table(x, state), reference(x, state))
        assert_wholly_split(model, 2)
        assert_wholly_split(table, 2)


@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss, F.huber_loss])
@pytest.mark.parametrize("way", ["single", "data", "node"])
def test_a_loss_keeps_its_weights_for_each_element(function, way, devices):
    def weighted(y, target, weight):
        return function(y, target, weight=weight)

    inputs = [gm.Input(3) for _ in range(3)]
    model = gm.Graph(inputs, weighted(*inputs)) if way == "node" else Function(weighted)
    model = model if way == "node" else gm.parallelize(model, devices=devices, strategy=way)
    assert_same_call(model, Function(weighted), torch.randn(8, 3), torch.randn(8, 3), torch.rand(8, 3))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_decoder_layer_is_split_when_every_size_equals_the_batch(batch_first, workers):
    reference = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first)
    table = gm.DataParallelTable(copy.deepcopy(reference), workers(3), dim=0 if batch_first else 1)
    padding = torch.arange(6) >= torch.randint(1, 7, (6, 1))
    masks = {
        "tgt_mask": torch.ones(6, 6, dtype=torch.bool).triu(1),
        "tgt_key_padding_mask": padding,
        "memory_key_padding_mask": padding.flip(0),
    }
    inputs = torch.randn(6, 6, 8), torch.randn(6, 6, 8)
    assert_close(table(*inputs, **masks), reference(*inputs, **masks))
    assert_wholly_split(table, 3)
