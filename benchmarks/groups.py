"""A Transformer on one row: graphmod's groups against one rank, and against PyTorch's tensor parallelism by hand.

python -m benchmarks.groups
python -m benchmarks.groups --devices cuda:0 cuda:1 --width 4096 --tokens 8192

It uses every GPU if there are several, and otherwise two CPU ranks of one thread each.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as by_hand
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import graphmod as gm
from benchmarks.ranks import Rival, check_losses, cross_entropy, seconds
from benchmarks.timing import hardware, in_turn, parser_for_ranks, ratio

WORDS, HEAD = 4096, 64


class Block(nn.Module):
    """Written as PyTorch's tensor parallelism needs it: with three projections, and no number of heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.before_attention = nn.Identity()  # Where the plan by hand gathers once for all three.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.before_attention(self.norm1(x))
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


def transformer(width: int, layers: int) -> nn.Sequential:
    blocks = [Block(width) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.LayerNorm(width), nn.Linear(width, WORDS, bias=False))


def one_rank(module: nn.Module, ids: torch.Tensor, target: torch.Tensor) -> Rival:
    def backward() -> Any:
        if dist.get_rank():
            return 0.0
        (loss := cross_entropy(module(ids), target)).backward()
        return loss.detach()

    return Rival(module.to(ids.device), backward)


def pytorchs(module: nn.Sequential, ids: torch.Tensor, target: torch.Tensor, *, sequence: bool) -> Rival:
    """The plan of PyTorch's tutorial and of torchtitan, with the loss on the sharded logits."""
    stream = Shard(1) if sequence else Replicate()
    blocks = [name for name, layer in module.named_children() if isinstance(layer, Block)]
    inner: dict[str, Any] = {
        "before_attention": by_hand.PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate()),
        **{name: by_hand.ColwiseParallel() for name in "qkv"},
        "up": by_hand.ColwiseParallel(input_layouts=stream),
        **{name: by_hand.RowwiseParallel(output_layouts=stream) for name in ("out", "down")},
        **{name: by_hand.SequenceParallel() for name in ("norm1", "norm2") if sequence},
    }
    plan: dict[str, Any] = {
        "0": by_hand.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        **{f"{block}.{name}": style for block in blocks for name, style in inner.items()},
        str(len(module) - 1): by_hand.ColwiseParallel(input_layouts=stream, use_local_output=False),
    }
    if sequence:
        plan[str(len(module) - 2)] = by_hand.SequenceParallel()
    by_hand.parallelize_module(module.to(ids.device), init_device_mesh(ids.device.type, (dist.get_world_size(),)), plan)

    def backward() -> torch.Tensor:
        with by_hand.loss_parallel():
            (loss := cross_entropy(module(ids), target)).backward()
        return loss.detach().to_local() / dist.get_world_size()  # type: ignore[attr-defined]

    return Rival(module, backward)


def graphmod(module: nn.Module, ids: torch.Tensor, target: torch.Tensor, **options: Any) -> Rival:
    options |= {"loss": cross_entropy, "example_target": target, "optimizer": torch.optim.SGD}
    model = gm.parallelize(module, (ids,), **options)
    return Rival(model, lambda: model.step(ids, target=target) / dist.get_world_size(), model.plan)


def work(rival: Rival) -> list[float]:
    """The most that any rank does in a step: its arithmetic, and the bytes of activations that it saves."""
    saved: dict[int, torch.UntypedStorage] = {}  # That of a gathered weight is emptied after use.
    weights = {getattr(each, "piece", each).untyped_storage().data_ptr() for each in rival.module.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    attention = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *s, **_: sdpa_flop_count(*s[:3]),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *s, **_: sdpa_backward_flop_count(
            *s[:4]
        ),
    }
    with (
        FlopCounterMode(display=False, custom_mapping=attention) as counter,
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    ):
        rival.backward()
    dist.all_reduce(
        found := torch.tensor([counter.get_total_flops(), sum(map(len, saved.values()))]), dist.ReduceOp.MAX
    )
    return found.tolist()


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cpu" if dist.get_backend() == "gloo" else torch.accelerator.current_device_index())
    module, (ids, target) = transformer(options.width, options.layers), torch.randint(WORDS, (2, 1, options.tokens))
    makers: dict[str, Callable[..., Rival]] = {
        "one rank": one_rank,
        "by hand, tensor": partial(pytorchs, sequence=False),
        "by hand, tensor+sequence": partial(pytorchs, sequence=True),
        **{name: partial(graphmod, mesh={name: dist.get_world_size()}, costs="estimate") for name in options.meshes},
        "auto": graphmod,
    }
    rivals = {name: make(copy.deepcopy(module), ids.to(device), target.to(device)) for name, make in makers.items()}
    check_losses(rivals)
    times = in_turn({name: partial(seconds, rival, 1, device) for name, rival in rivals.items()}, options.rounds)
    shares = {name: work(rival) for name, rival in rivals.items() if not name.startswith("by hand")}
    if dist.get_rank():
        return
    median = {name: statistics.median(taken) for name, taken in times.items()}
    best, plan = (
        min((name for name in rivals if name.startswith("by hand")), key=median.__getitem__),
        rivals["auto"].plan,
    )
    print(f"{hardware([str(device)])}; {dist.get_world_size()} ranks of one thread; {options.rounds} rounds")
    print(f"{'':26}{'step':>10}   {'speed against one rank':24}{'against the best by hand':26}arithmetic  activations")
    for name, taken in times.items():
        speeds = f"{ratio(times['one rank'], taken):24}{ratio(times[best], taken):26}"
        line = f"{name:26}{median[name] * 1e3:7.1f} ms   {speeds}"
        print(line + "".join(f"{a / b:<12.2f}" for a, b in zip(shares.get(name, ()), shares["one rank"], strict=False)))
    assert plan and plan.step_time
    print(f"auto chose {plan.parallelism}, and predicted {plan.step_time * 1e3:.1f} ms.")


def main() -> None:
    parser = parser_for_ranks(__doc__)
    parser.add_argument("--meshes", nargs="*", default=["tensor", "sequence", "tensor+sequence"], help="beside auto")
    for name, default in {"width": 512, "layers": 4, "tokens": 1024, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    gm.launch(run, options, devices=options.devices)


if __name__ == "__main__":
    main()
