"""Fine-tune a chat model with LoRA on two ranks, from the meta device. Generate, save, and compare with one device.

It needs `pip install transformers peft`, and downloads 270 MB unless --model names a folder.
"""

import argparse
import builtins
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BatchEncoding

import graphmod as gm


def conversations() -> list[list[dict[str, str]]]:
    """A question about each of Python's built-in functions, answered by the first line of its documentation."""
    functions = [each for name, each in vars(builtins).items() if type(each) is type(len) and name[0] != "_"]
    pairs = [(f"What does {each.__name__} do?", (each.__doc__ or "").splitlines()[0]) for each in functions]
    return [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]


def padded_batches(tokenizer: Any, steps: int) -> list[BatchEncoding]:
    chats, batches = conversations(), []
    for rows in torch.randint(len(chats), (steps, 4)).tolist():
        batch = tokenizer.apply_chat_template([chats[row] for row in rows], padding=True, return_tensors="pt")
        batch["labels"] = batch.input_ids.where(batch.attention_mask.bool(), -100)
        batches.append(batch)
    return batches


def train(model: nn.Module, backward: Any, batches: list[BatchEncoding], rate: float) -> list[float]:
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(backward(batch).item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses


def on_ranks(options: argparse.Namespace, batches: list[BatchEncoding], prompt: BatchEncoding) -> Any:
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
    net = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    model = gm.parallelize(net, batches[0], weights=options.model, strategy=options.strategy)
    held = sum(getattr(weight, "piece", weight).numel() for weight in model.parameters())
    print(f"Rank {torch.distributed.get_rank()} holds {held:,} weights", flush=True)
    gm.save_weights(options.output / "untrained", model)  # For the comparison, which must start from the same.
    losses = train(model, lambda batch: model.step(**batch), batches, options.rate)
    device = next(model.parameters()).device
    tokens = model.eval().generate(**prompt.to(device), max_new_tokens=options.tokens, do_sample=False)
    gm.save_weights(options.output / "adapter", model)
    return losses, tokens.cpu()


def on_one_device(options: argparse.Namespace, batches: list[BatchEncoding], prompt: BatchEncoding) -> Any:
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, options.output / "untrained", is_trainable=True, torch_device="cpu").train()

    def backward(batch: BatchEncoding) -> torch.Tensor:
        (loss := model(**batch).loss).backward()
        return loss

    losses = train(model, backward, batches, options.rate)
    return losses, model.eval().generate(**prompt, max_new_tokens=options.tokens, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name, or a folder")
    parser.add_argument("--strategy", default="pipeline")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="for the adapter")
    options = parser.parse_args()
    if not Path(options.model).is_dir():
        options.model = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = padded_batches(tokenizer, options.steps)
    prompt = tokenizer.apply_chat_template([conversations()[0][:1]], add_generation_prompt=True, return_tensors="pt")

    devices = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu", "cpu"]
    spread, tokens = gm.launch(on_ranks, options, batches, prompt, devices=devices)
    plain, expected = on_one_device(options, batches, prompt)
    print("step  one device  two ranks")
    for step, (one, two) in enumerate(zip(plain, spread, strict=True), 1):
        print(f"{step:4}  {one:10.6f}  {two:9.6f}")
    print(f"Largest difference: {max(abs(one - two) for one, two in zip(plain, spread, strict=True)):.1e}")
    print(f"The answer: {tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])!r}")
    print("One device gives", "the same tokens." if torch.equal(tokens, expected) else "other tokens.")


if __name__ == "__main__":
    main()
