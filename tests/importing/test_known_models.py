"""Models from Hugging Face and torch.nn: opened in full, exact, and really spread."""

import copy
import functools

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.importing.models import MODELS, gpt2, text
from tests.importing.support import assert_same_seeded_call, imported, without_dropout
from tests.ranks.support import on_ranks
from tests.support import assert_close, gradients, latest_placements
from tests.sweeps import LONG, pairs, some

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:enable_nested_tensor")]
# These two normalise in float32 whatever their dtype, and so round a shard's gradient differently.
TOLERANCE = {"llama": 1e-5, "t5": 1e-5}


def no_cache(model):
    return {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) else {}


@functools.cache
def _prepared(name):
    model, keywords = MODELS[name]()
    return (*imported(without_dropout(model), keywords(4, 6)), keywords)


def prepared(name):
    """Each model is imported once, and each test gets copies."""
    graph, reference, keywords = _prepared(name)
    return copy.deepcopy(graph), copy.deepcopy(reference), keywords


@pytest.mark.parametrize("name", some(["gpt2", "llama", "t5"], 3))
def test_using_the_original_does_not_outdate_the_graph(name, tmp_path):
    model, keywords = MODELS[name]()
    graph, reference = imported(model.eval(), given := keywords(2, 6))
    model.generate(given["input_ids"], max_new_tokens=2, decoder_start_token_id=0, pad_token_id=0)
    model(**given, output_hidden_states=True)
    model.save_pretrained(tmp_path)
    (other := MODELS["vit"]())[0](**other[1](1, 1))  # The registries of the library grow.
    assert_same_seeded_call(graph, reference, extra=no_cache(reference), **given)


@pytest.mark.parametrize("name", some(MODELS, start=1))
def test_it_is_the_same_model_in_both_modes_and_at_any_size(name):
    model, keywords = MODELS[name]()
    graph, reference = imported(model.eval(), keywords(2, 6))
    assert not graph.opaque and not graph.training
    assert list(graph.state_dict()) == list(reference.state_dict())
    assert [(key, id(each)) for key, each in graph.named_parameters()] == [
        (key, id(each)) for key, each in model.named_parameters()
    ]
    called = {id(graph.find_module(node)) for node in graph.find_nodes(nn.Module)}
    assert len(called) >= 4 and id(model) not in called
    for mode, rows, length in [(True, 3, 9), (False, 1, 1), (True, 5, 2), (False, 7, 7)]:
        graph.train(mode), reference.train(mode)
        assert_same_seeded_call(graph, reference, extra=no_cache(reference), **keywords(rows, length))


@pytest.mark.parametrize("name", some(MODELS))
def test_every_node_that_reads_the_batch_is_split(name, workers):
    graph, reference, keywords = prepared(name)
    model = gm.parallelize(graph, example_kwargs=keywords(4, 6), devices=workers(2), strategy="data")
    given = keywords(5, 7)
    assert_same_seeded_call(model, reference, extra=no_cache(reference), tolerance=TOLERANCE.get(name, 1e-9), **given)
    whole = {node: why for node, why in latest_placements(model).items() if why != 2}
    assert not whole and len(latest_placements(model)) >= 4


STAGED = [name for name in MODELS if name != "llama" and (LONG or name != "t5")]


@pytest.mark.parametrize(("name", "strategy"), pairs(STAGED, ["pipeline", "model"]))
def test_it_is_cut_into_stages(name, strategy, workers):
    graph, reference, keywords = prepared(name)
    devices = workers(2)
    model = gm.parallelize(graph, example_kwargs=keywords(4, 6), devices=devices, strategy=strategy)
    given = keywords(5, 7)
    assert_same_seeded_call(model, reference, extra=no_cache(reference), tolerance=TOLERANCE.get(name, 1e-9), **given)
    assert {worker for node in model.plan.nodes for worker in node.workers} == {0, 1}
    if name != "lstm":  # Its tie may keep all weights together.
        assert {weight.device for weight in model.parameters()} == set(map(torch.device, devices))


def test_a_tie_survives_training_and_a_checkpoint_loads_both_ways(workers):
    graph, reference, keywords = prepared("gpt2")

    def loss(output, target):
        return nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    model = gm.parallelize(graph, example_kwargs=keywords(4, 6), devices=workers(2), strategy="pipeline", loss=loss)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for _ in range(3):
        words = keywords(4, 5)["input_ids"]
        model.step(words, target=words)
        loss(reference(words), words).backward()
        assert_close(gradients(model), gradients(reference))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert model.lm_head.weight is model.transformer.wte.weight
    reference.load_state_dict(model.state_dict())
    model.load_state_dict(reference.state_dict())


def test_no_device_or_dtype_is_baked_in(devices):
    model, _ = gpt2(attn_implementation="eager")
    graph, reference = imported(model.float().eval(), text(2, 5))
    given = text(3, 4)
    logits = graph.double().to(devices[0])(**{key: value.to(devices[0]) for key, value in given.items()}).logits
    assert logits.device == torch.device(devices[0])
    assert_close(logits, reference.double()(**given).logits)


def test_labels_hidden_states_and_tuples_are_returned_as_asked():
    model, _ = gpt2()
    options = {"output_hidden_states": True, "return_dict": False, "use_cache": False}
    example = text(2, 5)
    graph, _ = imported(model, example | options | {"labels": example["input_ids"]})
    given = text(3, 4)
    assert_same_seeded_call(graph, copy.deepcopy(model), **given, **options, labels=given["input_ids"].flip(0))


def test_asking_the_model_for_hidden_states_leaves_its_graph_working():
    model, _ = gpt2()
    graph, reference = imported(model, text(2, 5))
    model(**text(2, 5), output_hidden_states=True)
    assert_same_seeded_call(graph, reference, extra=no_cache(reference), **text(3, 4))


def test_a_cache_that_is_asked_for_keeps_the_model_whole():
    model, keywords = gpt2()
    with pytest.warns(UserWarning, match="the model itself .* DynamicCache"):
        graph = gm.from_module(model.eval(), keywords(2, 5) | {"use_cache": True})
    given = keywords(3, 4) | {"use_cache": True}
    assert graph(**given).keys() == model(**given).keys()


def test_it_is_drawn_and_summarised(tmp_path):
    graph, _, keywords = prepared("gpt2")
    run = graph.run(**keywords(2, 5))
    assert run.value("transformer.h.1.mlp.c_fc").shape == (2, 5, 32)
    for subject in (graph, run):
        gm.draw(subject, tmp_path / "gpt2.svg")
        assert "c_attn" in (tmp_path / "gpt2.svg").read_text() and "c_attn" in str(gm.summary(subject))


def _step_on_ranks(graph, strategy, example, given):
    model = gm.parallelize(graph, example_kwargs=example, strategy=strategy, loss=_squares, costs="estimate")
    loss = model.step(**given)
    torch.optim.SGD(model.parameters(), 1.0).step()
    return loss, gm.gather_state_dict(model)


def _squares(output, _):
    return nn.functional.mse_loss(output.logits, torch.ones_like(output.logits))


@pytest.mark.parametrize(("name", "strategy"), some([("vit", "pipeline"), ("gpt2", "data"), ("resnet", "data")]))
def test_it_trains_across_ranks(name, strategy):
    graph, reference, keywords = prepared(name)
    given = keywords(5, 7)
    loss, state = on_ranks(2, _step_on_ranks, graph, strategy, keywords(4, 6), given)[0]
    (expected := _squares(reference(**given), None)).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()
    assert_close((loss, dict(state)), (expected.detach(), dict(reference.state_dict())))


@pytest.mark.long
def test_it_is_compiled_and_exported_like_its_model():
    graph, reference, keywords = prepared("gpt2")
    words = keywords(3, 5)["input_ids"]
    for traced in (torch.compile(graph, backend="eager"), torch.export.export(graph, (words,)).module()):
        assert_close(traced(words).logits, reference(words).logits)
