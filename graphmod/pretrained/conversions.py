"""Between a model's tensors and those of its files, by the rules of transformers and peft."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.pretrained import models


@dataclass(eq=False)
class Conversion:
    """Tensors that are converted together, as the experts of a layer are stacked. Most are alone, and only renamed."""

    name: str
    keys: dict[str, str | None] = field(default_factory=dict)  # Each with the pattern that matched it.
    converter: Any = None
    model: Any = None
    rename: Callable[[str], str] = str

    def apply(self, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.rename(self.name): read(key) for key in self.keys}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {self.rename(key): each[0] if isinstance(each, list) else each for key, each in made.items()}


def _unchanged(keys: Iterable[str]) -> list[Conversion]:
    return [Conversion(key, {key: None}) for key in keys]


def _grouped(
    model: Any, keys: Iterable[str], rules: list[Any], state: dict[str, Any] | None = None
) -> list[Conversion]:
    """As `from_pretrained` does, given the model's `state`. Otherwise, as `save_pretrained` does."""
    from transformers import core_model_loading as loading

    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[tuple[str, str | None], Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        if state is None:
            name, pattern = loading.apply_converters(key, converters)
        else:
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
        conversion = Conversion(name, {}, pattern and by_pattern[pattern], model)
        if state is None:
            conversion.rename = lambda each: loading.apply_renamings(each, renamings)
        found.setdefault((name, None if pattern else key), conversion).keys[key] = pattern
    return list(found.values())


def for_loading(model: Any, keys: Collection[str], state: dict[str, Any]) -> list[Conversion]:
    if not models.is_transformer(model):
        return _unchanged(keys)
    from transformers.conversion_mapping import get_model_conversion_mapping

    return _grouped(model, keys, get_model_conversion_mapping(model), state)


def for_saving(model: Any, state: Mapping[str, Any]) -> list[Conversion]:
    """A weight is left out if the config ties it to another, and it is still tied."""
    if not models.is_transformer(model) or models.has_adapters(model):
        return _unchanged(state)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    keys = [key for key in state if ties.get(key, key) == key or state[key] is not state.get(ties[key])]
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [each for each in rules if not isinstance(each, PrefixChange)]
    return _grouped(model, keys, [each.reverse_transform() for each in reversed(rules)])


def adapter_state(model: Any, adapter: str, state: Mapping[str, Any], embeddings: bool | str) -> dict[str, Any]:
    """The tensors of one adapter, under the keys of its file."""
    from peft import get_peft_model_state_dict

    prefix = "" if models.is_peft_model(model) else "base_model.model."
    chosen = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=embeddings)
    return {prefix + key: each for key, each in chosen.items()}
