"""`weights=` and `save_weights`, against safetensors, transformers and peft."""

import copy
import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import graphmod as gm
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of
from graphmod.pretrained import tensor_files
from graphmod.sharding.holdings import Sharding
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.support import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
BOTH = (0, 1)
SEATS = {
    "stages": [((0,), None)] * 2 + [((1,), None)] * 3,
    "slices": [(BOTH, "columns"), (BOTH, "rows"), (BOTH, None), (BOTH, "gathered"), (BOTH, "columns")],
}


def declare(device="cpu", tied=True):
    with torch.device(device):
        net = nn.Sequential(nn.Embedding(9, 7), nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 7), nn.Linear(7, 9))
    if tied:
        net[4].weight = net[0].weight
    return net


def write(path, state):
    save_file({key: each.clone() for key, each in state.items()}, path)
    return path


def seated(net, seats, weights=None):
    plan = gm.plan(net, strategy="data", costs="estimate")
    pairs = zip(plan.nodes, SEATS[seats], strict=True)
    nodes = [dataclasses.replace(node, workers=workers, sharding=way, span=None) for node, (workers, way) in pairs]
    return gm.parallelize(net, plan=dataclasses.replace(plan, strategy="mixed", nodes=tuple(nodes)), weights=weights)


def alone(net, weights=None):
    return gm.parallelize(net, devices=["cpu"], strategy="single", costs="estimate", weights=weights)


def tensors(net):
    return dict(net.named_parameters()) | dict(net.named_buffers())


def contents(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def transformer(name, device="cpu", **options):
    import transformers as hf

    kind = getattr(hf, name)
    if "Mixtral" in name:
        options |= {"num_key_value_heads": 2, "num_local_experts": 11}
    with torch.device(device):
        return kind(kind.config_class(**SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | options))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_one_process_loads_onto_each_weights_device(device, devices, tmp_path):
    reference, net, x = declare().eval(), declare(device).double().eval(), torch.arange(8)
    state = {key: each for key, each in reference.state_dict().items() if key != "0.weight"}
    before, weights = torch.get_rng_state(), list(net.parameters())
    model = gm.parallelize(net, (x,), devices=devices, strategy="model", weights=write(tmp_path / "w", state))
    assert torch.equal(before, torch.get_rng_state()) and net[4].weight is net[0].weight is weights[0]
    assert len({each.device for each in net.parameters()}) > 1
    assert_close(tensors(net), tensors(reference.double()), 0)
    assert_close(model(x), reference(x))
    gm.save_weights(tmp_path / "out", model)
    (plain := declare().double()).load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    assert_close(tensors(plain), tensors(reference), 0)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("seats", SEATS)
def test_each_rank_reads_only_its_share_and_all_save_the_whole(seats, device, tmp_path):
    reference = declare(tied=False)
    path = write(tmp_path / "w", reference.state_dict())

    def check():
        read, sizes = tensor_files.Entry.read, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensor_files, "_BLOCK", 40)
            patch.setattr(tensor_files.Entry, "read", lambda *args: (sizes.append(args[1].numel()), read(*args)))
            model = seated(net := declare(device, tied=False), seats, path)
            gm.save_weights(tmp_path / "out", model)
        assert_same_share(model, reference, 0)
        assert sum(sizes) == sum(piece_of(each).numel() for each in tensors(net).values())
        assert_close(model(torch.arange(8)), copy.deepcopy(reference)(torch.arange(8)), 1e-5)
        assert_same_share(seated(net, ({*SEATS} - {seats}).pop(), tmp_path / "out"), reference, 0)
        return sum(sizes)

    assert max(on_ranks(2, check)) < 0.7 * sum(each.numel() for each in tensors(reference).values())
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(reference.state_dict()), 0)


def spoil(how, path):
    state = declare().state_dict()
    changes = {
        "extra": {"5.weight": torch.ones(1)},
        "misshapen": {"3.weight": torch.ones(5, 7)},
        "quantised": {"3.weight": torch.ones(7, 5, dtype=torch.int8)},
        "untied": {"4.weight": state["4.weight"] + (torch.arange(63).view(9, 7) == 62)},
    }
    if how == "missing":
        del state["3.bias"]
    data = write(path, state | changes.get(how, {})).read_bytes()
    damaged = {"short": data[:-1], "empty": b"", "pointer": b"version 1\noid", "header": data.replace(b"F32", b"F33")}
    path.write_bytes(damaged.get(how, data))


FAULTS = {
    "missing": r"missing: '3\.bias'",
    "extra": r"extra: '5\.weight'",
    "misshapen": r"'3\.weight' is float32\[5, 7\] for float32\[7, 5\]",
    "quantised": r"'3\.weight' is int8",
    "untied": r"'[04]\.weight' and '[04]\.weight' differ",
    "short": "spoilt' is truncated",
    "empty": "spoilt' is not a safetensors file",
    "pointer": "spoilt' is not a safetensors file",
    "header": "spoilt' has a damaged header",
}


@pytest.mark.parametrize("how", FAULTS)
def test_weights_that_do_not_fit_are_named_on_every_rank_and_change_nothing(how, tmp_path):
    spoil(how, path := tmp_path / "spoilt")

    def check():
        for net in (declare(), declare("meta")):
            before = copy.deepcopy(tensors(net))
            with pytest.raises(gm.GraphError, match=FAULTS[how]):
                seated(net, "slices", path) if dist.is_initialized() else alone(net, path)
            assert_close(tensors(net), before, 0)

    check()
    on_ranks(2, check)


def test_ranks_must_have_the_same_files(tmp_path):
    for rank in BOTH:
        write(tmp_path / str(rank), declare().state_dict())

    def check():
        with pytest.raises(gm.PlanError, match="rank 1 has other `weights`"):
            seated(declare("meta"), "stages", tmp_path / str(dist.get_rank()))
        with pytest.raises(FileNotFoundError, match="snapshot_download"):
            seated(declare("meta"), "stages", tmp_path / str(dist.get_rank() + 1))

    on_ranks(2, check)


class Counted(nn.Linear):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count) if self.count >= 0 else {"count": self.count}

    def set_extra_state(self, state):
        self.count = int(state)


def test_extra_state_is_kept_if_it_is_a_tensor(tmp_path):
    (net := Counted(2, 2)).count = 7
    gm.save_weights(tmp_path, net)
    net.count = -1
    with pytest.raises(gm.GraphError, match="cannot hold '_extra_state'"):
        gm.save_weights(tmp_path, net)
    assert alone(net, tmp_path).module.count == 7


@pytest.mark.parametrize(
    ("saved", "built", "options"),
    [
        ("LlamaForCausalLM", "LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("GPT2Model", "GPT2LMHeadModel", {}),
        ("GPT2LMHeadModel", "GPT2Model", {}),
        ("BertForMaskedLM", "BertForMaskedLM", {}),
        ("MixtralForCausalLM", "MixtralForCausalLM", {}),
        ("NomicBertModel", "NomicBertModel", {}),
    ],
)
def test_a_transformer_loads_and_saves_as_in_its_own_library(saved, built, options, tmp_path):
    transformer(saved, **options).save_pretrained(tmp_path / "in", max_shard_size=8000)
    assert (tmp_path / "in" / tensor_files.INDEX).exists()
    model = alone(net := transformer(built, "meta", **options), tmp_path / "in")
    reference = type(net).from_pretrained(tmp_path / "in")
    assert_close(tensors(net), tensors(reference), 0)
    gm.save_weights(tmp_path / "out", model)
    again, report = type(net).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(tensors(again), tensors(reference), 0)
    type(net)(net.config).save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "theirs"))
    assert ours.keys() == theirs.keys() and contents(tmp_path / "out").keys() == contents(tmp_path / "theirs").keys()


def test_ranks_convert_experts_and_keep_the_generation_config(tmp_path):
    from graphmod.distributed.placing import place_weights
    from graphmod.distributed.world import current_world
    from graphmod.pretrained.stored import Stored

    reference = transformer("MixtralForCausalLM").bfloat16()
    reference.generation_config.eos_token_id = [2, 7]
    reference.save_pretrained(tmp_path / "in")

    def check():
        net = transformer("MixtralForCausalLM", "meta").bfloat16()
        wanted = {name: Sharding.of(BOTH, each.dim() - 1) for name, each in net.named_parameters()}
        place_weights(net, wanted, current_world(), stored := Stored(net, tmp_path / "in"))
        stored.finish()
        assert all(isinstance(each, ShardedTensor) for each in net.parameters())
        gm.save_weights(tmp_path / "out", net)

    on_ranks(2, check)
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("in", "out")), 0)
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "in" / name).read_text()) == json.loads((tmp_path / "out" / name).read_text())


def test_a_damaged_folder_names_its_file(tmp_path):
    transformer("GPT2Model").save_pretrained(tmp_path, max_shard_size=8000)
    (shard := min(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(gm.GraphError, match=f"{shard.name}' is missing"):
        alone(transformer("GPT2Model", "meta"), tmp_path)
    (tmp_path / tensor_files.INDEX).write_text("{")
    with pytest.raises(gm.GraphError, match=r"index\.json' is damaged"):
        alone(transformer("GPT2Model", "meta"), tmp_path)


def test_a_backbone_loads_under_a_new_head(tmp_path):
    (reference := transformer("LlamaForCausalLM")).save_pretrained(tmp_path)
    net = transformer("LlamaForSequenceClassification", "meta")
    with pytest.raises(gm.GraphError, match=r"missing: 'score\.weight'\n  extra: 'lm_head\.weight'"):
        alone(net, tmp_path)
    alone(net, {"model": tmp_path})
    assert_close(tensors(net.model), tensors(reference.model), 0)
    assert 0.01 < net.score.weight.std() < 0.03


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM", "ViTModel", "CLIPModel"])
def test_a_transformer_on_the_meta_device_is_initialised_by_its_own_rules(name):
    halves = {"text_config": SIZES, "vision_config": SIZES | {"patch_size": 4}} if "CLIP" in name else {}
    alone(net := transformer(name, "meta", **halves))
    first, second = (tensors(transformer(name, **halves)) for _ in range(2))
    for key, each in tensors(net).items():
        if torch.equal(first[key], second[key]):
            assert torch.equal(each, first[key]), key
        elif each.numel() > 200:
            assert each.std().item() == pytest.approx(first[key].std().item(), rel=0.25), key
            assert torch.equal(each == 0, first[key] == 0), key


def adapted(base, method="LoraConfig", **options):
    import peft

    with torch.device(base.device if "init_lora_weights" in options else "cpu"):
        return peft.get_peft_model(base, getattr(peft, method)(**{"target_modules": ["q_proj", "up_proj"]} | options))


@pytest.mark.filterwarnings("ignore:.*(embedding|config file)")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"method": "IA3Config", "feedforward_modules": ["up_proj"]},
    ],
    ids=["lora", "dora", "pissa", "ia3"],
)
def test_adapters_around_a_meta_base_start_as_peft_starts_them(options, tmp_path):
    import peft

    (base := transformer("LlamaForCausalLM")).save_pretrained(tmp_path / "base")
    model = alone(net := adapted(transformer("LlamaForCausalLM", "meta"), **options), tmp_path / "base")
    first, second = (tensors(adapted(copy.deepcopy(base), **options)) for _ in range(2))
    for key, each in tensors(net).items():
        assert each.requires_grad == first[key].requires_grad
        if torch.equal(first[key], second[key]):
            assert_close({key: each}, {key: first[key]}, 1e-6)
        else:
            assert each.std().item() == pytest.approx(first[key].std().item(), rel=0.3), key
    for each in filter(lambda weight: weight.requires_grad, net.parameters()):
        each.data += torch.randn_like(each)
    gm.save_weights(tmp_path / "adapter", model)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device="cpu")
    assert_close(tensors(theirs), tensors(net), 1e-6)
    again = adapted(transformer("LlamaForCausalLM", "meta"), **options)
    alone(again, [tmp_path / "base", tmp_path / "adapter"])
    assert_close(tensors(again), tensors(net), 1e-6)


def test_adapters_that_would_start_from_wrong_values_are_refused(tmp_path):
    transformer("LlamaForCausalLM").save_pretrained(tmp_path)
    with pytest.raises(gm.GraphError, match="peft may have derived"):
        alone(adapted(transformer("LlamaForCausalLM"), use_dora=True), tmp_path)
    with pytest.raises(gm.GraphError, match="belongs to a trained adapter"):
        alone(adapted(transformer("LlamaForCausalLM", "meta"), inference_mode=True), tmp_path)
    gm.save_weights(tmp_path, adapted(transformer("LlamaForCausalLM")))
    with pytest.raises(gm.GraphError, match="holds a peft adapter"):
        gm.save_weights(tmp_path, transformer("LlamaForCausalLM"))


@pytest.mark.parametrize("links", [True, False])
def test_a_save_shows_all_old_files_or_all_new_ones_at_every_moment(links, tmp_path, monkeypatch):
    def visible(folder):
        return {name: data for name, data in contents(folder).items() if not name.startswith(".")}

    def refuse(*args):
        raise OSError("no links here")

    def watched(*args):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))  # What a kill leaves.
        replace(*args)

    transformer("GPT2Model").save_pretrained(folder := tmp_path / "out", max_shard_size=20_000)
    (folder / "tokenizer.json").write_text("{}")
    net, old, moments, replace = transformer("GPT2LMHeadModel", hidden_size=8), visible(folder), [], os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched)
        if not links:
            patch.setattr(Path, "symlink_to", refuse)
        gm.save_weights(folder, net)
    new = contents(folder)
    assert new.keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert not links or all(visible(each) in (old, new) for each in moments)
    for each in moments:
        gm.save_weights(each, net)
        assert contents(each) == new and sorted(os.listdir(each)) == sorted(new)
        assert not any(file.is_symlink() for file in each.iterdir())


def test_a_full_disk_is_an_error_on_every_rank_and_loses_nothing(tmp_path):
    gm.save_weights(tmp_path / "old", declare())
    before = contents(tmp_path)

    def fail(*args):
        raise OSError("No space left on device")

    def check():
        model = seated(declare(), "slices")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensor_files, "write_tensors", fail)
            for name in ("old", "new"):
                with pytest.raises(OSError, match="No space left"):
                    gm.save_weights(tmp_path / name, model)

    on_ranks(2, check)
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["old"]
