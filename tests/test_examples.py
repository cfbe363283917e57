"""Every example runs as it stands, small, and does what it says."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In this process, an example finds the accelerators of the tests."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def python(*arguments, cwd):
    """In a process of its own, it finds only real ones."""
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_learns(printed):
    first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", printed))
    assert last < 0.8 * first


def test_three_inputs(run, tmp_path):
    printed = run("three_inputs.py")
    assert printed.count("gradInput") == 3 and "match one device" in printed
    assert "gradInput" in (tmp_path / "three_inputs.svg").read_text()


def test_stft(run):
    assert_learns(printed := run("stft.py", "--steps", "15"))
    assert re.search(r"spectrum +stft +split", printed) and "match one device" in printed


def test_lstm(run):
    assert_learns(printed := run("lstm.py", "--steps", "8"))
    assert re.search(r"LSTM 96 -> 96 +split", printed) and re.search("b.The ", printed)


def test_unet(run, tmp_path):
    assert_learns(printed := run("unet.py", "--steps", "6"))
    assert "4 micro-batches" in printed and "match one device" in printed
    assert "down0" in (tmp_path / "unet.svg").read_text() and (tmp_path / "unet_timeline.svg").exists()


def test_two_towers(run):
    assert_learns(printed := run("two_towers.py", "--steps", "15"))
    assert re.search(r"image_code +normalize +split", printed) and re.search(r"contrastive +whole", printed)
    assert "match one device" in printed


@pytest.mark.long
def test_finetuning_a_small_random_gpt2_follows_one_device_across_a_restart(run, tmp_path):
    import transformers as hf
    from tokenizers import pre_tokenizers

    letters = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    hf.GPT2Tokenizer(vocab=letters | {"<|endoftext|>": 256}, merges=[]).save_pretrained(tmp_path / "model")
    config = hf.GPT2Config(vocab_size=257, n_embd=32, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256)
    (model := hf.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "model")
    options = ["--model", "model", "--length", "16", "--rate", "0.003"]
    printed = run("finetune_gpt2.py", *options)
    curves = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE)]
    assert len(curves) == 20 and curves[-1][0] < curves[0][0] - 0.5
    assert all(abs(one - two) < 1e-4 for one, two in curves)
    held = re.findall(r"holds ([\d,]+) weights, and starts at step 10", printed)
    assert len(held) == 2 and all(int(each.replace(",", "")) < model.num_parameters() for each in held)
    assert "polyline" in (tmp_path / "demo-output" / "losses.svg").read_text()


@pytest.mark.long
def test_finetuning_a_small_random_llama_with_lora_follows_one_device(run, tmp_path):
    import transformers as hf
    from tokenizers import pre_tokenizers

    letters = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = hf.GPT2Tokenizer(vocab=letters | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content[:16] }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=257, **sizes)).save_pretrained(tmp_path / "model")
    printed = run("finetune_lora.py", "--model", "model", "--steps", "2", "--tokens", "3", "--rate", "0.1")
    curves = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE)]
    assert len(curves) == 2 and all(abs(one - two) < 1e-4 for one, two in curves) and "the same tokens" in printed
    assert (tmp_path / "demo-output" / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.long
def test_the_notebook(tmp_path):
    """Its cells run as in a notebook: in a `__main__` that has no file for the ranks to import."""
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    printed = python("-c", f"{code}\nprint(gm.draw(graph)._repr_svg_())", cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"Loss [a-z ]+: (\S+)", printed)]
    assert len(losses) == 2 and max(losses) < 0.2 and "match one device" in printed and "<svg" in printed
