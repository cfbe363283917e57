"""Operations inside a user's module: those that keep rows apart are split, the rest run whole, and all are exact.

Every size of the input is 4, like the number of rows, so that no shape can tell which axis is the batch.
"""

import numpy
import pytest
import torch
from torch.nn import functional as F

from tests.support import Function, assert_ran_whole, assert_same_call, assert_wholly_split, parallel_pair

pytestmark = pytest.mark.usefixtures("float64")
W = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4)


def filled(x):
    out = x.new_zeros(x.shape[0], 2, 4)
    out[:, 0] = x[:, 1]
    out[..., 1] += x[:, 2, :2]
    return out


def masked(x):
    y = x.clone()
    y[y > 0] = 0.5
    return y


def written_by_row(x):
    y = x.clone()
    y[torch.arange(len(x)), x[:, 0].argmax(1)] = 0
    return y


def first_row_zeroed(x):
    y = x.clone()
    y[0] = 0
    return y


def columns_zeroed_by_all_rows(x):
    y = x.clone()
    y[:, x[:, 0].argmax(1)] = 0
    return y


ROW_WISE = {
    "differences with a start": lambda x: torch.diff(x, prepend=x[:, :1] * 2, dim=1),
    "arithmetic": lambda x: (2 - x) * x.exp() / (1 + x.abs()) ** 2,
    "activations": lambda x: F.gelu(x) + F.softplus(x) + F.logsigmoid(x) + F.threshold(x, 0.1, 2.0),
    "shared operand": lambda x: x * W + W[0],
    "reductions": lambda x: x.sum(1) + x.mean(-1) + x.amax(2) + x.std(1) + x.logsumexp(1) + x.norm(dim=1),
    "max with indices": lambda x: x.max(1),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, dim=-1) + x.cumsum(2) + F.normalize(x, dim=1),
    "sort and topk": lambda x: (x.sort(1), x.topk(2)),
    "flatten": lambda x: x.reshape(x.shape[0], -1),
    "rows merged with time": lambda x: (x.view(-1, 4) @ W).view(x.size(0), 4, 4),
    "time merged with rows": lambda x: x.transpose(0, 1).reshape(-1, 4).tanh(),
    "time-major result": lambda x: x.permute(2, 0, 1),
    "heads merged with rows": lambda x: x.view(len(x) * 2, 2, 4).bmm(x.view(-1, 4, 2)),
    "slices": lambda x: x[:, 1:3, ::2] + x[..., None, 0, :2] + x[:, [0, 2], :2],
    "last token": lambda x: x[torch.arange(x.size(0), device=x.device), x[:, 0].argmax(1)],
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "lookup": lambda x: W[x.argmax(1)] * x,
    "cat and split": lambda x: torch.cat(x.chunk(2, 1)[::-1], 2) + torch.stack(x.unbind(2), 1).view(-1, 2, 8),
    "class token": lambda x: torch.cat([W[None, :1].expand(len(x), -1, -1), x], 1),
    "repeat": lambda x: x.repeat(2, 1, 1).sum(2),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 0),
    "zeros of the batch's size": filled,
    "ones on its device": lambda x: x + torch.ones(x.shape[0], 1, 1, device=x.device) + torch.ones(4, device=x.device),
    "ones on no device": lambda x: x + torch.ones(4) + torch.arange(4),
    "masked assignment": masked,
    "assignment by row": written_by_row,
    "products": lambda x: x @ x.mT + W @ x + torch.einsum("bij,bkj->bik", x, x) + torch.einsum("...j,jk", x, W),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=W) + x.tril(),
    "pad, flip and roll": lambda x: F.pad(x, (1, 2, 0, 1)).flip(1).roll(1, 2),
    "convolution": lambda x: F.max_pool1d(F.conv1d(x, W[:, :, None]), 2),
    "norms": lambda x: F.layer_norm(x, (4,)) + F.group_norm(x, 2) + F.instance_norm(x),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    "fourier": lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 2j),
    "distances": lambda x: F.cosine_similarity(x, x.flip(1), dim=1) + torch.cdist(x, W[None])[:, 0],
    "loss for each row": lambda x: F.cross_entropy(x, x.argmin(1), reduction="none"),
    "a distribution": lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x.flip(1)),
    "a constant from NumPy": lambda x: x + torch.from_numpy(numpy.arange(4.0)),
    "no_grad inside": lambda x: x * torch.no_grad()(torch.sign)(x) + x.detach(),
    "a size that is returned": lambda x: (x * 2, x.shape[0], x.shape[1]),
}

MIXING = {
    "centring": lambda x: x - x.mean(0),
    "centring by everything": lambda x: x - x.mean(),
    "similarities": lambda x: x.flatten(1) @ x.flatten(1).T,
    "gram matrix": lambda x: x[:, 0].T @ x[:, 1],
    "outer difference": lambda x: x[:, None] - x[None],
    "softmax over rows": lambda x: x.softmax(0),
    "softmax over rows, from the end": lambda x: F.softmax(x, dim=-3),
    "softmax over rows, by axis": lambda x: torch.softmax(x, axis=0),
    "softmax over moved rows": lambda x: x.transpose(0, 2).softmax(-1),
    "softmax over merged rows": lambda x: x.view(-1, 4).softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(0).values,
    "flip": lambda x: x.flip(0),
    "flip two": lambda x: torch.flip(x, dims=(1, 0)),
    "roll": lambda x: x.roll(1, 0),
    "roll flattened": lambda x: x.roll(1),
    "shift by padding": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "first row": lambda x: x * x[0],
    "first rows": lambda x: x[:2],
    "every other row": lambda x: x[::2],
    "rows by a list": lambda x: x[[1, 0, 3, 2]],
    "rows by their own data": lambda x: x[x[:, 0].argmax(1)],
    "rows gathered": lambda x: x.gather(0, x.argmax(1, keepdim=True).expand(-1, 4, -1) * 0),
    "first row zeroed": first_row_zeroed,
    "columns zeroed by all rows": columns_zeroed_by_all_rows,
    "scrambling view": lambda x: x.reshape(4, len(x), 4),
    "pairs of rows": lambda x: x.view(-1, 2, 4, 4).sum(1),
    "doubling": lambda x: torch.cat([x, x * 2]).view(-1, 32),
    "repeats of everything, flattened": lambda x: x.permute(1, 2, 0).repeat_interleave(2),
    "transposed sum": lambda x: x[:, 0] + x[:, 0].T,
    "diagonal": lambda x: x[:, 0].diagonal(),
    "triangle": lambda x: x[:, 0].tril(),
    "weights for each row": lambda x: x * W[:, :, None],
    "product over rows": lambda x: W @ x[:, 0],
    "einsum over other rows": lambda x: torch.einsum("bij,cjk->bik", x, x),
    "attention across rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "convolution along rows": lambda x: F.conv1d(x.permute(1, 2, 0), W[:, :, None].expand(4, 4, 3), padding=1),
    "pooling along rows": lambda x: F.avg_pool1d(x.permute(1, 2, 0), 3, 1, 1),
    "layer norm over rows": lambda x: F.layer_norm(x, x.shape),
    "fourier over rows": lambda x: torch.fft.fft(x, dim=0),
    "fourier over everything": lambda x: torch.fft.fftn(x),
    "differences between rows": lambda x: torch.diff(x, prepend=x[:1], dim=0),
    "normalising columns": lambda x: F.normalize(x, dim=0),
    "division by the batch size": lambda x: x / x.shape[0],
    "division by len": lambda x: x * len(x) ** -0.5,
    "division by numel": lambda x: x.sum(1) / x.numel(),
    "filling with the batch size": lambda x: x + torch.full((len(x), 1, 1), float(len(x))),
    "a tensor of the batch size": lambda x: x + torch.tensor(len(x)),
    "row numbers": lambda x: x + torch.arange(len(x)).view(-1, 1, 1),
    "row numbers with a new axis": lambda x: x + torch.arange(len(x))[:, None, None],
    "a constant from NumPy, of the batch size": lambda x: x + torch.from_numpy(numpy.array([len(x)])),
    "ramp": lambda x: x + torch.linspace(0, 1, len(x)).view(-1, 1, 1),
    "table cut to the batch": lambda x: x + W[: len(x), None],
    "branch on the batch size": lambda x: x * 2 if len(x) > 3 else x * 3,
    "choice by the batch size": lambda x: [x.sin(), x.cos()][len(x) > 3],
    "loop over rows": lambda x: torch.stack([row * (k + 1) for k, row in enumerate(x)]),
    "branch on the data": lambda x: x * 2 if x.sum() > 0 else x * 3,
    "branch on each row": lambda x: x * 2 if (x[:, 0, 0] > 0).any() else -x,
    "item": lambda x: x / x.abs().max().item(),
    "numpy": lambda x: x * float(x.detach().cpu().numpy().std()),
    "boolean selection": lambda x: x[x > 0],
    "loss against a whole target": lambda x: F.mse_loss(x[:, 0], W),
    "loss with classes along the rows": lambda x: F.cross_entropy(x[:, 0].T, torch.tensor([0, 0, 0, 0])),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_operations_are_split(name, workers):
    for count in (2, 3, 4):
        model, reference = parallel_pair(Function(ROW_WISE[name]), workers(count))
        assert_same_call(model, reference, torch.randn(4, 4, 4))
        assert_wholly_split(model, count)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", MIXING)
def test_operations_that_mix_rows_run_whole(name, workers):
    for count in (2, 4):
        model, reference = parallel_pair(Function(MIXING[name]), workers(count))
        assert_same_call(model, reference, torch.randn(4, 4, 4))
        assert_ran_whole(model)


def test_a_write_to_what_is_a_copy_of_the_batch_but_a_view_of_one_row(workers):
    def bump_last(x):
        last = (hidden := x * 2)[:, -1].contiguous()
        last += 1
        return hidden, last

    model, reference = parallel_pair(Function(bump_last), workers(4))
    for rows in (8, 5):
        assert_same_call(model, reference, torch.randn(rows, 4, 4))
