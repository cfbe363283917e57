"""`save_weights`."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphmod.distributed import traffic
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.errors import GraphError
from graphmod.pretrained import conversions, models, tensor_files
from graphmod.pretrained.tensor_files import ADAPTER, INDEX, WEIGHTS
from graphmod.storage.checkpoints.contents import find_path
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Weights
from graphmod.storage.replacing import replacing
from graphmod.tracing.specs import is_dense


def _on_first(tensor: torch.Tensor) -> torch.Tensor:
    """Only rank 0's result means anything."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if not tensor.is_in(tensor.sharding):
        return tensor.full_tensor()
    if tensor.sharding.is_whole_at(0):
        return tensor.piece
    return traffic.collect(tensor.piece, tensor, tensor.sharding, tensor.world, brief=True)


def _write_file(file: Path, model: nn.Module, state: dict[str, Any], team: Team) -> None:
    """Rank 0 writes, and has one tensor of the others' at a time."""

    def begin() -> tuple[list[conversions.Conversion], dict[str, int]]:
        for key, value in state.items():
            if not isinstance(value, torch.Tensor) or not is_dense(value):
                raise GraphError(f"safetensors cannot hold {key!r}, which is no dense tensor. Use save_checkpoint.")
        steps, likes = conversions.for_saving(model, state), dict[str, torch.Tensor]()
        for step in steps:
            likes |= step.apply(lambda key: torch.empty(state[key].shape, dtype=state[key].dtype, device="meta"))
        return steps, {} if team.rank else tensor_files.write_header(file, likes)

    def write(step: conversions.Conversion) -> None:
        wholes = {key: _on_first(state[key]) for key in step.keys}
        if team.rank == 0:
            tensor_files.write_tensors(file, offsets, step.apply(wholes.pop))

    steps, offsets = team.each(begin)
    for step in steps:
        team.each(functools.partial(write, step))


def _write_configs(draft: Path, model: Any) -> None:
    """As `save_pretrained` does, without changing the model's own."""
    if models.has_adapters(model):
        base = models.base_of(model)
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for name, config in copy.deepcopy(model.peft_config).items():
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
            config.save_pretrained(str(_folder_of(name, draft)), auto_mapping_dict=None if config.task_type else origin)
    elif models.is_transformer(model):
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, draft, config=config)
        config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)


def _folder_of(adapter: str, draft: Path) -> Path:
    return draft if adapter == "default" else draft / adapter


def _former_shards(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(GraphError, FileNotFoundError):
        shards = {each.name for each in tensor_files.read_index(folder / INDEX).values()}
        yield from (Path(name) for name in sorted(shards) if name.endswith(".safetensors"))
    yield Path(INDEX)


def save_weights(folder: str | os.PathLike[str], model: nn.Module) -> None:
    """Write a model's weights to `folder` as safetensors, which `parallelize` reads as `weights`.

    A Hugging Face model comes with its config, for `from_pretrained`. Of a peft model only the adapters are written,
    for `PeftModel.from_pretrained`. Across ranks, all must call it; rank 0 writes, one tensor at a time. Other files in
    the folder are kept. Until it returns, and if it fails or is killed, the earlier weights stay whole.
    """
    target, weights = find_path(folder, "save_weights", "the model"), Weights(model, "save_weights")
    team, own = Team(weights.world, "in save_weights"), models.behind(weights.module)
    adapted = models.has_adapters(own)
    state = weights.state | {key: each for part in team.gather(weights.others(team.rank)) for key, each in part.items()}

    def begin() -> Path:
        if target.exists() and not target.is_dir():
            raise GraphError(f"save_weights writes a folder, and {str(target)!r} is a file.")
        if not adapted and (target / "adapter_config.json").exists():
            raise GraphError(
                f"{str(target)!r} holds a peft adapter, which from_pretrained would apply to these weights.\n"
                "  Save them in another folder."
            )
        draft = stack.enter_context(replacing(target, () if adapted else _former_shards(target)))
        _write_configs(draft, own)
        return draft

    with contextlib.ExitStack() as stack:
        draft = team.first(begin)
        for name in own.peft_config if adapted else ():
            chosen = team.each(functools.partial(conversions.adapter_state, own, name, state, embeddings="auto"))
            _write_file(_folder_of(name, draft) / ADAPTER, own, chosen, team)
        if not adapted:
            _write_file(draft / WEIGHTS, own, state, team)
        team.first(stack.close)
