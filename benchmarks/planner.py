"""The planner: predicted against counted memory on the test suite's simulated devices, and its time on large graphs.
Or its plans for Llama 3 on GPUs that are only described, beside torchtitan's recipes in the same simulator.

python -m benchmarks.planner
python -m benchmarks.planner --llama
"""

import argparse
import gc
import itertools
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import graphmod as gm
from tests import simdev
from tests.planner import models

MIB = 1 << 20
STRATEGIES = ("single", "data", "model", "pipeline")
NODES, WIDTH, ROWS = 5000, 1024, 4096

TOKENS = 8192
LLAMAS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}  # Width, that of the MLP, layers and heads.
# The model, its GPUs, the rows of a batch, and the mesh of torchtitan's recipe.
CLUSTERS = [
    ("8B", 64, 64, {"shard": 64}),
    ("70B", 512, 64, {"shard": 64, "tensor+sequence": 8}),
    ("70B", 512, 512, {"shard": 64, "tensor+sequence": 8}),
]


def peak_error(make: Callable[[], Any], **options: Any) -> tuple[int, int]:
    """The busiest device's peak in two steps with Adam, and the plan's prediction of it."""
    module, inputs, target, loss = make()
    gc.collect()
    simdev.reset()
    model = gm.parallelize(module, inputs, devices=simdev.DEVICES, loss=loss, **options)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model.step(*inputs, target=target)
        optimizer.step()
    return max(simdev.peaks()), max(forecast.peak_bytes for forecast in model.plan.forecasts)


def chain(widths: list[int]) -> nn.Module:
    pairs = itertools.pairwise([WIDTH, *widths])
    return nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair, device="meta"), nn.ReLU())])


def tangle() -> nn.Module:
    """Each node reads one or two of the thirty before it."""
    draw, nodes, read = random.Random(0), [gm.Input(WIDTH)], set[int]()
    for place in range(NODES - 1):
        sources = [draw.choice(nodes[-30:]) for _ in range(1 + (place % 3 == 2))]
        read.update(map(id, sources))
        nodes.append(sources[0] + sources[1] if sources[1:] else sources[0] >> nn.Linear(WIDTH, WIDTH, device="meta"))
    return gm.Graph(nodes[0], [node for node in nodes if id(node) not in read] >> gm.CAddTable())


def h100s(devices: int) -> gm.Hardware:
    """Eight to a machine, with NVLink and an adapter of 400 Gb/s each, at about four fifths of those links' speeds."""
    links = {"link_bandwidth": 3.5e11, "network_bandwidth": 4e10, "network_adapters": 8}
    return gm.Hardware(
        devices=devices, machines=devices // 8, memory=80e9, flops=6e14, memory_bandwidth=2.5e12, **links
    )


def llama(size: str) -> nn.Module:
    import transformers

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    common = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": TOKENS, "use_cache": False}
    config = transformers.LlamaConfig(**dict(zip(names, LLAMAS[size], strict=True)), **common)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def show(title: str, plan: gm.Plan, rows: int) -> None:
    assert plan.step_time
    rate, peak = rows * TOKENS / plan.step_time / len(plan.devices), max(each.peak_bytes for each in plan.forecasts)
    recomputed = sum(node.span is not None for node in plan.nodes) / len(plan.nodes)
    print(f"  {title:8}{plan.step_time:6.2f} s{rate:7.0f} tokens/s a GPU{peak / MIB / 1024:6.1f} GiB  {plan.mesh}")
    print(
        f"{'':12}{plan.microbatches} micro-batches, {plan.schedule}, {recomputed:.0%} of nodes recomputed", flush=True
    )


def llamas() -> None:
    print("Predictions for Llama 3 with AdamW and bfloat16 autocast. Nothing here runs on a GPU.")
    for size, devices, rows, recipe in CLUSTERS:
        model, words = llama(size), torch.zeros(rows, TOKENS, dtype=torch.int64)
        example = {"input_ids": words, "labels": words}
        options = {"hardware": h100s(devices), "optimizer": torch.optim.AdamW, "autocast": torch.bfloat16}
        start = time.process_time()
        plan = gm.plan(model, example, **options)
        print(f"{size} on {devices} GPUs, {rows} rows: imported and planned in {time.process_time() - start:.0f} CPU s")
        show("auto", plan, rows)
        show("recipe", gm.plan(plan.opened, example, mesh=recipe, **options), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="store_true")
    if parser.parse_args().llama:
        llamas()
        return
    simdev.register()
    print("Peak MiB on the busiest of four devices, and the error of the prediction")
    print(f"{'':16}" + "".join(f"{name:>16}" for name in STRATEGIES))
    for make in models.ALL:
        pairs = [peak_error(make, strategy=strategy) for strategy in STRATEGIES]
        print(f"{make.__name__:16}" + "".join(f"{real / MIB:9.1f} {told / real - 1:+6.0%}" for real, told in pairs))

    print(f"\nCPU seconds to plan {NODES} nodes for 64 devices of 4 GB, on one machine and on eight")
    graphs = {
        "chain": lambda: chain([WIDTH] * (NODES // 2)),
        "tangle": tangle,
        "all widths differ": lambda: chain(random.Random(0).sample(range(256, 3000), NODES // 2)),
    }
    for name, build in graphs.items():
        graph, example, seconds = build(), (torch.empty(ROWS, WIDTH, device="meta"),), []
        for machines in (1, 8):
            start = time.process_time()
            gm.plan(graph, example, hardware=gm.Hardware(devices=64, memory=4e9, machines=machines), loss=nn.MSELoss())
            seconds.append(time.process_time() - start)
        print(f"{name:20}" + "".join(f"{each:8.1f}" for each in seconds))


if __name__ == "__main__":
    main()
