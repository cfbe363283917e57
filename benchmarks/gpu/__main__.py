"""Everything that only a GPU can show, in under ten minutes and with no network.

make gpu
python -m benchmarks.gpu ranks speed
python -m benchmarks.gpu --dry-run

tests   the tests marked `cuda`, and those of replay and of the faults of several devices
ranks   each strategy on real NCCL ranks, against plain PyTorch
speed   step time, host waits and peak memory of ResNet-50 and GPT, beside DDP and nn.DataParallel
replay  the same of inception and CharRNN with replay=True, beside eager PyTorch and torch.compile's CUDA graphs

Ranks and workers get a GPU each where there are several, and otherwise share the one. A part that fails or hangs makes
the exit status 1, and the others still run.
"""

import argparse
import contextlib
import gc
import importlib
import importlib.util
import os
import signal
import sys
import time
from dataclasses import replace

import torch

from benchmarks.gpu import parts
from benchmarks.gpu.parts import Outcome, Part
from benchmarks.timing import hardware, markdown

GROUPS = ("tests", "ranks", "speed", "replay")
BUDGET = 570  # Seconds for all parts together.
RESERVE = 25  # Seconds kept back for each part that is yet to run, so that hangs cannot use up its time.
GRAPHMOD_NEEDS = ("cloudpickle", "graphviz", "networkx", "numpy", "pygraphviz", "safetensors", "tqdm")
FIGURES = ("Model", "Run by", "Step, ms", "Over the first (quartiles)", "Host waits", "Peak GiB")


def list_parts(gpus: int) -> dict[str, list[Part]]:
    backend = "NCCL" if gpus else "gloo"
    timed = max(gpus, 2)
    checked = 3 if gpus == 1 else timed  # Some orders of sends and receives deadlock only from three ranks up.
    parity = [Part(f"Training on {checked} {backend} ranks", "benchmarks.gpu.parity:run", 120, checked)]
    if gpus:
        parity.append(replace(parity[0], title=f"{parity[0].title}, with `device_id`", bind_device=True))
    speed = []
    for name in ("ResNet-50", "GPT"):
        speed += [
            Part(f"{name} on {timed} {backend} ranks", "benchmarks.gpu.speed:on_ranks", 120, timed, arguments=(name,)),
            Part(f"{name} in one process", "benchmarks.gpu.speed:in_one_process", 90, arguments=(name,)),
        ]
    tests = Part("CUDA and multi-device tests", "benchmarks.gpu.suite:run", 150, needs=("pytest",))
    replay = [
        Part(f"{name} replayed, against {rival}", f"benchmarks.gpu.replay:{function}", limit, arguments=(name,))
        for rival, function, limit in (("eager", "against_eager", 60), ("the compiler", "against_reduce_overhead", 240))
        for name in ("inception", "CharRNN")
    ]
    return {"tests": [tests], "ranks": parity, "speed": speed, "replay": replay}


def missing(packages: tuple[str, ...]) -> str:
    return ", ".join(package for package in packages if importlib.util.find_spec(package) is None)


def run_all(chosen: list[Part], gpus: int, budget: float = BUDGET) -> dict[str, Outcome]:
    outcomes, deadline = {}, time.monotonic() + budget
    for index, part in enumerate(chosen):
        print(f"\n{part.title}", flush=True)
        start = time.monotonic()
        spare = deadline - start - parts.GRACE - RESERVE * (len(chosen) - index - 1)
        if absent := missing(part.needs):
            outcome = Outcome(False, f"not run, since this Python lacks {absent}")
        else:
            outcome = parts.run(replace(part, limit=min(part.limit, spare)), gpus)
        decision = "Passed" if outcome.passed else "FAILED"
        print(f"  {decision} in {time.monotonic() - start:.0f} s: {outcome.summary}", flush=True)
        outcomes[part.title] = outcome
    return outcomes


def print_tables(outcomes: dict[str, Outcome], gpus: int) -> None:
    print(f"\n{hardware([f'cuda:{index}' for index in range(gpus)])}\n")
    if gpus == 0:
        print("A dry run, on the CPU with tiny models: its figures mean nothing.\n")
    elif gpus == 1:
        print("Ranks and workers share the one GPU, and NCCL runs over loopback sockets: compare only the ratios.\n")
    decisions = [(title, "passed" if each.passed else "FAILED", each.summary) for title, each in outcomes.items()]
    print(markdown(("Part", "Result", "Details"), decisions))
    if rows := [row for outcome in outcomes.values() for row in outcome.rows]:
        if gpus:
            print("\nA step is forward, backward and fused AdamW under bfloat16 autocast. Each rank or worker has")
            print("64 images of 224 by 224, or 8 rows of 1,024 tokens. Waits are those of the worst process, and")
            print("memory is the most that one process has allocated on one GPU, apart from the batch.")
            print("inception and CharRNN take forward and backward alone, in float32, on 32 images and 50 rows.")
        print(f"\n{markdown(FIGURES, rows)}")


def prepare_to_fork() -> None:
    """Import once what every process of a dry run would."""
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "graphmod"):
        with contextlib.suppress(ImportError):  # The parts that need it will say so.
            importlib.import_module(module)
    gc.freeze()  # Otherwise each process's first collection would copy the whole heap.


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--dry-run", action="store_true", help="run the same code on the CPU, with tiny models on gloo")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()!r}: choose from {', '.join(GROUPS)}")
    if options.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.exit(
            2,
            f"This needs a CUDA GPU, and torch {torch.__version__} under {sys.executable} finds none.\n"
            "  To run the same code on the CPU: make gpu ARGS=--dry-run\n",
        )
    if absent := missing(GRAPHMOD_NEEDS):
        print(f"{sys.executable} lacks {absent}. Nothing is installed here, so parts that import them will fail.")
    if options.dry_run:
        prepare_to_fork()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding is what stops a part's processes.
    gpus = 0 if options.dry_run else torch.cuda.device_count()
    groups = list_parts(gpus)
    outcomes = run_all([part for group in dict.fromkeys(options.groups or GROUPS) for part in groups[group]], gpus)
    print_tables(outcomes, gpus)
    return 0 if all(outcome.passed for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
