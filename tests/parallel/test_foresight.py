"""What a plan says of its example is what a call on that example does."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import graphmod as gm
from tests.importing.models import TEXT, VOCABULARY, padding, tokens
from tests.support import Function, assert_close, assert_same_call, latest_placements, parallel_pair
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64")
SIZES = TEXT | {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "use_cache": False}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
}


def planned(model):
    return {node.name: node.reason or len(node.rows) for node in model.plan.nodes if node.placement != "copied"}


@pytest.mark.parametrize(("name", "padded"), pairs(MODELS, [True, False]))
def test_a_hugging_face_model_runs_as_its_plan_says(name, padded, workers):
    mask = padding(4, 6) if padded else torch.ones(4, 6, dtype=torch.int64)
    example, plain = {"input_ids": tokens(4, 6), "attention_mask": mask}, MODELS[name]().eval()
    model = gm.parallelize(copy.deepcopy(plain), example_kwargs=example, devices=workers(2), strategy="data")
    assert_close(model(**example).logits, plain(**example).logits, 1e-6)  # Llama normalises in float32.
    assert planned(model) == latest_placements(model)


def centred_unless_open(x, gate):
    flags = x.new_zeros(2)
    flags[1:].add_(gate.to(x).sum())
    return x.sin() if flags.sum() > 0 else x - x.mean(0)


@pytest.mark.parametrize(("gate", "expected"), [(1.0, 2), (-1.0, "mixes rows in mean")])
def test_a_branch_on_a_shared_input_is_planned_as_the_example_takes_it(gate, expected, workers):
    x, given = gm.Input(3), gm.Input(batch_dim=None)
    scaled = given * 2
    last = gm.apply(Function(centred_unless_open), x, scaled)
    gm.name_nodes(locals())
    example = (torch.randn(4, 3), torch.full((5,), gate))
    model, reference = parallel_pair(gm.Graph([x, given], last), workers(2), *example)
    assert_same_call(model, reference, *example)
    assert planned(model) == latest_placements(model) == {"last": expected}


def test_layers_that_differ_only_in_their_numbers_are_planned_apart(workers):
    class Gated(nn.Module):
        def __init__(self, gate):
            super().__init__()
            self.register_buffer("gate", torch.full((5,), gate))

        def forward(self, x):
            return centred_unless_open(x, self.gate)

    layers = nn.Sequential(nn.Tanh(), Gated(1.0), Gated(-1.0))
    model, reference = parallel_pair(layers, workers(2), x := torch.randn(4, 3))
    assert_same_call(model, reference, x)
    assert planned(model) == latest_placements(model)
    assert list(planned(model).values()) == [2, 2, "mixes rows in mean"]
