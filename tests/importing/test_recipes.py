"""The usual ways to fine-tune a model, and the families that need more than a plain `forward`."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import graphmod as gm
from graphmod.errors import Outdated
from tests.importing.models import TEXT, VOCABULARY, llama, text, tokens
from tests.importing.support import assert_same_seeded_call, imported
from tests.support import Function, assert_close, forward_backward, latest_placements

pytestmark = pytest.mark.usefixtures("float64")
NO_CACHE = {"use_cache": False}


def labelled(rows, length):
    return text(rows, length) | {"labels": tokens(rows, length)}


def assert_spread(graph, reference, keywords, devices, whole=(), extra=NO_CACHE):
    """Only the nodes whose names end with one of `whole` may run whole."""
    assert_same_seeded_call(graph, reference, extra=extra, tolerance=1e-5, **keywords(3, 8))
    model = gm.parallelize(graph, example_kwargs=keywords(4, 6), devices=devices, strategy="data")
    assert_same_seeded_call(model, reference, extra=extra, tolerance=1e-5, **keywords(5, 7))
    placements = latest_placements(model)
    assert not {name: why for name, why in placements.items() if why != 2 and not name.endswith(whole)}
    return {name for name, why in placements.items() if why == 2}


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_lora_is_opened_and_its_switches_are_noticed(workers):
    graph, reference = imported(model := with_lora(llama()[0]), labelled(4, 6))
    with model.disable_adapter(), pytest.raises(Outdated, match="adapters"):
        graph(**labelled(2, 3))
    model.merge_adapter()
    with pytest.raises(Outdated, match="merged_adapters"):
        graph(**labelled(2, 3))
    model.unmerge_adapter()
    split = assert_spread(graph, reference, labelled, workers(2))
    assert {f"base_model.model.model.layers.1.mlp.up_proj.{name}" for name in ("base_layer", "lora_B.default")} < split


def saved_bytes(model, *args, **kwargs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
        model(*args, **kwargs)
    return sum(sizes)


@pytest.mark.parametrize(("wrap", "reentrant"), [(with_lora, True), (lambda model: model, False)])
def test_gradient_checkpointing_saves_its_memory_and_stays_split(wrap, reentrant, workers):
    model, _ = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    graph, reference = imported(model := wrap(model).train(), given := labelled(4, 6))
    assert saved_bytes(graph, **given) < saved_bytes(wrap(llama()[0]), **given) / 2
    if reentrant:  # It does not work with `autograd.grad`.
        reference.gradient_checkpointing_enable({"use_reentrant": False})
    split = assert_spread(graph, reference, labelled, workers(2))
    assert len([name for name in split if name.endswith(".checkpoint")]) == 2


def stack():
    return nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.3))])


def test_a_checkpointed_sequence_draws_the_same_numbers_again():
    model = Function(lambda m, x: checkpoint_sequential(m.layers, 3, x, use_reentrant=False), layers=stack())
    graph, reference = imported(model, x := torch.randn(5, 4))
    assert [entry.marks.recompute for entry in graph._structure.entries].count(True) == 2
    assert_same_seeded_call(graph, reference, x)
    reference.zero_grad()
    assert_same_seeded_call(copy.deepcopy(graph).eval(), reference.eval(), x)


def test_a_reentrant_checkpoint_that_would_get_no_gradient_stays_closed():
    model = Function(lambda m, x: m.last(checkpoint(m.layers, x, use_reentrant=True)), layers=stack(), last=stack())
    with pytest.warns(UserWarning, match="gives other gradients"):
        gm.from_module(model, torch.randn(5, 4))


def normed():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(*[nn.utils.weight_norm(nn.Conv1d(4, 4, 3)) for _ in range(2)])


def test_the_old_weight_norm_is_split_and_still_sets_its_attribute(workers):
    graph, reference = gm.from_module(model := normed(), torch.randn(4, 4, 6)), normed()
    for each in (model, reference):
        nn.init.constant_(each[0].weight_g, 3.0)
    split = assert_spread(
        graph, reference, lambda *sizes: {"input": torch.randn(sizes[0], 4, 6)}, workers(2), "setattr", {}
    )
    assert {"0.conv1d", "1.conv1d"} <= split
    assert_close(model[0].weight.cpu(), reference[0].weight)
    nn.utils.remove_weight_norm(model[0])
    with pytest.raises(Outdated):
        graph(torch.randn(4, 4, 6))


def test_a_mixture_of_experts_has_its_router_loss_and_only_its_experts_closed(workers):
    sizes = {"num_key_value_heads": 1, "num_local_experts": 3, "experts_implementation": "eager"}
    reference = copy.deepcopy(model := hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=VOCABULARY, **sizes, **TEXT)))

    def keywords(rows, length):
        return labelled(rows, length) | {"output_router_logits": True, "output_hidden_states": True}

    graph = gm.from_module(model, keywords(4, 6))
    experts = graph.find_nodes(type(model.model.layers[0].mlp.experts))
    assert not graph.opaque and set(experts) == {f"model.layers.{number}.mlp.experts" for number in range(2)}
    assert len((output := graph(**keywords(2, 3))).router_logits) == 2 and len(output.hidden_states) == 3
    assert "model.layers.1.self_attn.q_proj" in assert_spread(
        graph, reference, keywords, workers(2), ("experts", "softmax")
    )


def test_what_is_collected_from_inside_a_closed_module_keeps_the_collector_closed():
    model, _ = llama()
    model.set_attn_implementation("eager")
    model.model.layers[1].register_forward_hook(lambda *_: None)
    given = text(2, 4) | {"output_attentions": True, "use_cache": False}
    with pytest.warns(UserWarning, match="collects a tensor from inside"):
        graph = gm.from_module(model, given)
    assert_close(*[forward_backward(each, (), given) for each in (graph, model)])


@pytest.mark.long
def test_llava_has_its_towers_split(workers):
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **TEXT)
    language = hf.LlamaConfig(vocab_size=VOCABULARY, **TEXT)
    config = hf.LlavaConfig(vision_config=vision, text_config=language, image_token_index=1)

    def keywords(rows, length):
        given = labelled(rows, length + 4) | {"pixel_values": torch.randn(rows, 3, 8, 8)}
        given["input_ids"][:, :4] = 1
        return given

    graph, reference = imported(hf.LlavaForConditionalGeneration(config), keywords(4, 6))
    with pytest.raises(ValueError, match=r"LlavaModel refuses such an input at modeling_llava\.py"):
        graph(**keywords(2, 3) | {"pixel_values": torch.randn(3, 3, 8, 8)})
    split = assert_spread(graph, reference, keywords, workers(2), ("rows", "check", "check_1", "masked_scatter"))
    assert {"model.vision_tower.encoder.layers.0.mlp.fc1", "model.language_model.layers.1.mlp.up_proj"} < split


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.filler = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def mask(self, x):
        for row in torch.randperm(len(x))[:2].tolist() if self.training else ():
            x[row] = self.filler
        return x

    def forward(self, x):
        return self.last(self.mask(self.first(x)))


def test_a_method_that_cannot_be_followed_is_one_node(workers):
    graph, reference = imported(Masking(), torch.randn(4, 4))
    assert {"first", "last"} <= assert_spread(
        graph, reference, lambda rows, _: {"x": torch.randn(rows, 4)}, workers(2), "mask", {}
    )
    reference.zero_grad()
    assert_same_seeded_call(copy.deepcopy(graph).cpu().eval(), reference.eval(), torch.randn(3, 4))
