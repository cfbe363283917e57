"""What `weights=` names: finding each of a model's tensors in the files, before any is read."""

import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.errors import GraphError, describe
from graphmod.pretrained import conversions, models
from graphmod.pretrained.conversions import Conversion
from graphmod.pretrained.initialisers import initialisers
from graphmod.pretrained.tensor_files import ADAPTER, INDEX, WEIGHTS, Entry, read_entries
from graphmod.scratch import scratch
from graphmod.sharding.holdings import Share

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location] | Mapping[str, Location]


@dataclass(frozen=True)
class _Source:
    title: str
    like: torch.Tensor
    read: Callable[[torch.Tensor, Share], None]


def _find_file(location: Any) -> Path:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"`weights` is the path of a safetensors file or a folder, not {describe(location)}.")
    path = Path(location).expanduser()
    if not path.exists():
        hint = "there are no weights. For a model of the Hub, pass what huggingface_hub.snapshot_download returns"
        raise FileNotFoundError(errno.ENOENT, hint, str(path))
    if not path.is_dir():
        return path
    for name in (WEIGHTS, INDEX, ADAPTER):
        if (path / name).exists():
            return path / name
    raise GraphError(f"{str(path)!r} has no {WEIGHTS} and no {INDEX}.\n  Give the path of a safetensors file.")


def _listed(words: Iterable[str]) -> str:
    words = list(words)
    return ", ".join(words[:8]) + (f" and {len(words) - 8} more" if len(words) > 8 else "")


def _read_converted(
    conversion: Conversion, entries: Mapping[str, Entry], name: str, into: torch.Tensor, share: Share
) -> None:
    whole = conversion.apply(lambda key: entries[key].whole())[name]
    into.copy_(share.of(whole))


def _sources(conversion: Conversion, entries: Mapping[str, Entry]) -> Iterator[tuple[str, _Source]]:
    if conversion.converter is None:
        (key,) = conversion.keys
        yield conversion.name, _Source(repr(key), entries[key].like, entries[key].read)
        return
    keys = _listed(map(repr, conversion.keys))
    try:
        likes = conversion.apply(lambda key: entries[key].like)
    except Exception as error:
        raise GraphError(f"{keys} do not make up {conversion.name!r}: {error}") from error
    for name, like in likes.items():
        read = functools.partial(_read_converted, conversion, entries, name)
        yield name, _Source(f"{name!r} (from {keys})", like, read)


def _fits(source: _Source, tensor: torch.Tensor) -> bool:
    """Integers in a weight's place are quantised, and would need their scales."""
    quantised = tensor.requires_grad and not (source.like.is_floating_point() or source.like.is_complex())
    return source.like.shape == tensor.shape and not quantised and source.like.is_complex() <= tensor.is_complex()


class Stored:
    """It raises if the files do not fit the model, and changes nothing until `finish`."""

    def __init__(self, root: nn.Module, weights: Locations | None = None) -> None:
        self.summary: list[Any] = []  # Equal on ranks that have the same files.
        self._sources: dict[int, list[_Source]] = {}
        self._last_steps: list[Callable[[], Any]] = []
        root = models.behind(root)
        if isinstance(weights, Mapping):
            for path, location in weights.items():
                self._add(models.behind(root.get_submodule(path)), _find_file(location), headless=bool(path))
        elif weights is not None:
            files = [_find_file(each) for each in (weights if isinstance(weights, list | tuple) else [weights])]
            for file in sorted(files, key=lambda each: each.name == ADAPTER):
                self._add(root, file, headless=False)
        if weights is not None:
            self._check_adapters(root)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._sources

    def read(self, tensor: torch.Tensor, into: torch.Tensor, share: Share) -> None:
        """Fill `into` with a share of `tensor`'s stored values."""
        first, *others = self._sources[id(tensor)]
        first.read(into, share)
        for other in others:
            other.read(twin := scratch(into.shape, into.dtype), share)
            if not torch.equal(own := into.to(CPU), twin) and not torch.allclose(own, twin, 0, 0, equal_nan=True):
                raise GraphError(
                    f"{first.title} and {other.title} differ in the weights, and are one tensor in the model.\n"
                    "  Build the model without that tie, as with tie_word_embeddings=False."
                )

    def finish(self) -> None:
        """Set what is neither a parameter nor a buffer."""
        for step in self._last_steps:
            step()

    def _add(self, module: Any, file: Path, *, headless: bool) -> None:
        entries = read_entries(file)
        self.summary.append([(key, describe(each.like), each.sample) for key, each in entries.items()])
        if file.name == ADAPTER:
            if not models.has_adapters(module):
                raise GraphError(f"{str(file)!r} is an adapter.\n  Wrap the model with peft.get_peft_model first.")
            own = module.state_dict(keep_vars=True)
            state = conversions.adapter_state(module, module.active_adapter, own, embeddings=False)
            state |= {key: own[key] for key in entries.keys() & own.keys()}  # Embeddings may come with it.
            self._match(module, state, entries, [Conversion(key, {key: None}) for key in entries], file)
            return
        with models.without_adapters(module) as base:
            state = base.state_dict(keep_vars=True)
            if headless and models.is_transformer(base) and base.base_model is base:
                inside = {key: each for key, each in entries.items() if key.startswith(f"{base.base_model_prefix}.")}
                entries = inside or entries
            self._match(base, state, entries, conversions.for_loading(base, entries, state), file)
        if models.is_transformer(base) and base.can_generate():
            self._add_generation_config(base, file.with_name("generation_config.json"))

    def _match(
        self, model: Any, state: dict[str, Any], entries: dict[str, Entry], steps: list[Conversion], file: Path
    ) -> None:
        held = {id(each) for each in [*model.parameters(), *model.buffers()]}
        found: dict[int, list[_Source]] = {}
        extra, misshapen = {}, []
        for step in steps:
            if step.name not in state:
                extra[step.name] = _listed(map(repr, step.keys))
                continue
            for name, source in _sources(step, entries):
                tensor = state.get(name)
                if name.endswith(internals.EXTRA_STATE) and name in state:
                    source.read(value := torch.empty_like(source.like, device=CPU), Share())
                    owner = model.get_submodule(name.rpartition(".")[0])
                    self._last_steps.append(functools.partial(owner.set_extra_state, value))
                    del state[name]
                elif tensor is None:
                    extra[name] = source.title
                elif id(tensor) not in held:
                    raise GraphError(f"{name!r} is no parameter or buffer.\n  Use load_state_dict for this model.")
                else:
                    found.setdefault(id(tensor), []).append(source)
                    if not _fits(source, tensor):
                        misshapen.append(f"{source.title} is {describe(source.like)} for {describe(tensor)}")
        missing = {key for key, tensor in state.items() if id(tensor) not in found}
        odd = SimpleNamespace(missing_keys=missing, unexpected_keys=set(extra))
        if models.is_transformer(model):
            model._adjust_missing_and_unexpected_keys(odd)
        faults = {
            "missing": [repr(key) for key in state if key in odd.missing_keys],
            "extra": [title for name, title in extra.items() if name in odd.unexpected_keys],
            "misshapen": misshapen,
        }
        if lines := [f"  {fault}: {_listed(keys)}\n" for fault, keys in faults.items() if keys]:
            raise GraphError(
                f"the weights in {str(file)!r} do not fit this {type(model).__name__}.\n{''.join(lines)}"
                "  Build the model as it was saved. To load one part of it, pass weights={'that.part': path}."
            )
        self._sources |= found

    def _add_generation_config(self, model: Any, file: Path) -> None:
        """As `from_pretrained` does, unless the user has changed the model's own."""
        kind = type(model.generation_config)
        if file.is_file() and model.generation_config == kind.from_model_config(model.config):
            config = kind.from_pretrained(file.parent)
            self._last_steps.append(functools.partial(setattr, model, "generation_config", config))

    def _check_adapters(self, root: nn.Module) -> None:
        with models.without_adapters(root) as base:
            of_base = {id(each) for each in base.parameters()}
        names = {id(each): name for name, each in root.named_parameters()}
        for each in initialisers(root):
            own = list(each.module.parameters()) if any(one in self for one in each.base) else []
            if stale := [one for one in own if id(one) not in of_base and not one.is_meta and one not in self]:
                raise GraphError(
                    f"peft may have derived {names[id(stale[0])]!r} from values that `weights` would replace.\n"
                    "  Build the base model on the meta device, or load it before it is wrapped."
                )
        blank = [
            names[id(one)] for one in root.parameters() if one.is_meta and id(one) not in of_base and one not in self
        ]
        if blank and any(each.inference_mode for each in getattr(root, "peft_config", {}).values()):
            raise GraphError(
                f"{blank[0]!r} belongs to a trained adapter, whose values the meta device did not keep.\n"
                "  Pass weights=[base_folder, adapter_folder]."
            )
