"""What `from_module` costs, for models on the meta device and for one with weights.

python -m benchmarks.importing

The example is 8 padded rows of 512 tokens, with labels. Each import has a process of its own.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers as hf

import graphmod as gm
from benchmarks.timing import hardware, markdown

CASES = [("GPT2", 6, 768, "cpu"), ("GPT2", 6, 768, "meta"), ("GPT2", 6, 12288, "meta"), ("GPT2", 48, 768, "meta")]
CASES += [("Llama", 32, 4096, "meta")]
HEADER = ("Model", "Blocks", "Width", "Weights", "On", "Nodes", "CPU s", "Added peak MB")


def measure(family: str, blocks: int, width: int, device: str) -> tuple[str, ...]:
    torch.set_num_threads(1)
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": width // 64}
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family.lower(), **sizes))
    tokens = torch.randint(1000, (8, 512))
    mask = (torch.arange(512) < torch.arange(505, 513)[:, None]).long()
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    graph = gm.from_module(model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens})
    seconds, grown = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    assert not graph.opaque
    weights = f"{sum(weight.numel() for weight in model.parameters()) / 1e6:,.0f} M"
    nodes = len(graph._structure.entries)
    return family, str(blocks), str(width), weights, device, str(nodes), f"{seconds:.1f}", str(grown >> 10)


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(measure, *case).result() for case in CASES]
    print(hardware([]), markdown(HEADER, rows), sep="\n\n")


if __name__ == "__main__":
    main()
