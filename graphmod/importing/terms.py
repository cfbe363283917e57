"""Naming each tensor by how it was computed, so that two runs can be compared without their values.

Two tensors have the same term if the same ATen operators made them, with the same arguments, from the same weights and
inputs. Copies and the order of independent operators make no difference, but the order of random draws does.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from graphmod import internals
from graphmod.importing.hollow import Hollowing, Values, frozen, is_plain, operator_of, tensors_in

_COPIES = {"clone", "alias", "detach", "lift_fresh", "lift_fresh_copy"}
_RESHAPING = {"view", "expand", "slice"}  # They do nothing, if the shape stays.
_SYNONYMS = {"_unsafe_view": "view", "_reshape_alias": "view"}


class Term(NamedTuple):
    value: int
    gradient: int | None  # The ways back to the weights and inputs, if it has any.


class _Known(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    term: Term
    writes: int  # How many writes to its storage the term covers.


def _keeps_form(tensor: torch.Tensor, view: torch.Tensor) -> bool:
    return is_plain(tensor) and (tensor.shape, tensor.dtype) == (view.shape, view.dtype)


class Terms(internals.TorchDispatchMode):
    """One run. Runs that share `numbers` can be compared."""

    def __init__(self, hollowing: Hollowing, numbers: dict[Hashable, int]) -> None:
        super().__init__()
        self._hollowing, self._numbers = hollowing, numbers
        self._known: dict[int, _Known] = {}
        self._writes = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Term]]()
        self._draws, self._paused = 0, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _log(self, tensor: torch.Tensor) -> list[Term]:
        return self._writes.get(tensor.untyped_storage(), []) if self._writes and is_plain(tensor) else []

    def name(self, tensor: torch.Tensor, key: Hashable) -> None:
        """Say what a weight or input is."""
        self._set(tensor, Term(number := self._number(key), number))

    def _set(self, tensor: torch.Tensor, term: Term) -> None:
        self._known[id(tensor)] = _Known(weakref.ref(tensor), term, len(self._log(tensor)))

    def of(self, tensor: torch.Tensor) -> Term:
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            self.name(tensor, self._contents(tensor))
        elif len(log := self._log(tensor)) > known.writes:  # It was written through another view.
            writes = log[known.writes :]
            flows = any(each.gradient is not None for each in (known.term, *writes))
            value = self._number(("written", known.term.value, *[each.value for each in writes]))
            self._set(tensor, Term(value, self._number((value, *writes)) if flows else None))
        term = self._known[id(tensor)].term
        return term if tensor.requires_grad else Term(term.value, None)

    def _contents(self, tensor: torch.Tensor) -> Hashable:
        """For a tensor that no operator has made, such as one from NumPy."""
        if not is_plain(tensor) or tensor.is_meta or self._hollowing.level(tensor) is Values.NONE:
            return "unknown", tensor.dtype
        with internals.no_dispatch_modes():
            data = tensor.detach().resolve_conj().resolve_neg().cpu().flatten().clone().view(torch.uint8).numpy()
        return tensor.shape, tensor.dtype, hashlib.blake2b(data.tobytes()).digest()

    def derive(self, results: list[torch.Tensor], operation: Hashable, arguments: Any) -> None:
        """Give the results of an operation their terms."""
        for tensor, term in zip(results, self._terms(operation, arguments, len(results)), strict=True):
            self._set(tensor, term)

    def _terms(self, operation: Hashable, arguments: Any, count: int) -> list[Term]:
        gradients = []

        def value(tensor: torch.Tensor) -> int:
            gradients.append((term := self.of(tensor)).gradient)
            return term.value

        call = self._number((operation, frozen(arguments, value)))
        values = [self._number((call, place)) for place in range(count)]
        flows = any(each is not None for each in gradients)
        return [
            Term(each, self._gradient(each, self._number((each, *gradients)) if flows else None)) for each in values
        ]

    def _gradient(self, value: int, gradient: int | None) -> int | None:
        if torch.is_grad_enabled():
            return gradient
        return self._number(("an autograd.Function", value)) if internals.in_function_forward() else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, operator_of(func)
        result = func(*args, **kwargs)
        if self._paused:
            return result
        name = _SYNONYMS.get(operator.name, operator.name.removesuffix("_"))
        results, written = list(tensors_in([result])), operator.written(args, kwargs)
        if name in _COPIES or (name in _RESHAPING and not written and _keeps_form(args[0], results[0])):
            term = self.of(args[0])
            self._set(results[0], Term(term.value, self._gradient(term.value, term.gradient)))
            return result
        self._draws += operator.draws
        viewed = name == "view" and is_plain(args[0])  # A -1 among its sizes makes no difference.
        arguments = (args[0], results[0].shape, results[0].dtype) if viewed else (args, *kwargs.items())
        results += [each for each in written if not any(each is other for other in results)]
        terms = self._terms((name, self._draws * operator.draws), arguments, len(results))
        for tensor, term in zip(results, terms, strict=True):
            if any(tensor is each for each in written):
                if not torch.is_grad_enabled() and not internals.in_function_forward():
                    term = Term(term.value, self.of(tensor).gradient)
                if is_plain(tensor) and not operator.reshapes:
                    self._writes.setdefault(tensor.untyped_storage(), []).append(term)
            self._set(tensor, term)
        return result
