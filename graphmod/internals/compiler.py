"""The compiler, and its fake tensors and symbolic sizes."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return torch._disable_dynamo(function)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which the compiler of torch 2.11 takes to be always true if it sees the call."""
    return torch.compiler.is_exporting()


vars(is_exporting)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing the compiler.


def never_compiling() -> contextlib.AbstractContextManager[Any]:
    """Within this, what was given to `torch.compile` runs as it is. The compiler is not imported for that."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def keeping_saved_tensors(*, compiled: bool) -> Iterator[None]:
    """What is `compiled` within this does not reuse the memory of saved tensors, so its backward can run again."""
    with (
        importlib.import_module("torch._functorch.config").patch(donated_buffer=False)
        if compiled
        else contextlib.nullcontext()
    ):
        yield


def _take_own_context(grads: Any) -> None:
    if torch._C._is_key_in_tls("context") and (shared := torch._C._get_obj_in_tls("context")) is not None:
        torch._C._stash_obj_in_tls("context", shared.copy())


def allow_backward_side_by_side(results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> None:
    """In torch 2.13, compiled backward passes all enter one `contextvars.Context`, which two threads cannot at once."""
    if torch.__version__ >= "2.16":
        return
    pending: list[Any] = [each.grad_fn for each in results if not each.is_cpu]
    seen = {None, *[each.grad_fn for each in operands]}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.name() == "CompiledFunctionBackward":
                node.register_prehook(_take_own_context)
            pending += [source for source, _ in node.next_functions if source and source.next_functions]


FAKE_TENSOR_LOG = "torch._subclasses.fake_tensor"


@functools.cache
def _keep_fake_device_guard() -> None:
    """Where a CUDA build sees no GPU, the first thread to use fake tensors sets up a guard for the whole process.

    Torch 2.11 frees it when that thread ends, and the next use crashes. So this thread never ends.
    """
    if torch.__version__ >= "2.16" or not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    ready = threading.Event()

    def own() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        ready.set()
        threading.Event().wait()

    threading.Thread(target=own, name="fake CUDA guard", daemon=True).start()
    ready.wait()


def fake_tensors() -> Any:
    """Within it, new tensors are fake."""
    from torch._subclasses.fake_tensor import FakeTensorMode  # It takes a while to import.

    _keep_fake_device_guard()
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


class SymbolicSizes:
    """A symbol for each hint, and a way to make tensors fake. Each symbol stands for a size of at least 2."""

    def __init__(self, hints: Sequence[int]) -> None:
        # These take a while to import.
        from torch._dynamo.source import ConstantSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes

        self._names = symbolic_shapes.SYMPY_INTERP
        self._shapes = shapes = symbolic_shapes.ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        _keep_fake_device_guard()
        self._mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._originals = [
            shapes.create_symbol(hint, ConstantSource(f"size_{place}"), symbolic_shapes.DimDynamic.DYNAMIC)
            for place, hint in enumerate(hints)
        ]
        pairs = zip(self._originals, hints, strict=True)
        self.symbols: list[Any] = [shapes.create_symintnode(symbol, hint=hint) for symbol, hint in pairs]

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Without the Python dispatcher, the C++ of some composite operators would fix the symbols' values."""
        with self._mode, torch._C._EnablePythonDispatcher():
            yield

    @staticmethod
    def expression(number: Any) -> Any:
        """As SymPy has it."""
        return number.node.expr if hasattr(number, "node") else number

    def conditions(self) -> Callable[[Sequence[int]], bool]:
        """Whether all that was assumed so far holds for these values of the symbols."""
        text = self._shapes.produce_guards_expression(self.symbols, ignore_static=False) or "True"
        code, names = compile(text, "<graphmod sizes>", "eval"), dict(self._names)
        return lambda values: (
            min(values, default=2) >= 2
            and eval(code, names, {"L": {f"t{at}": value for at, value in enumerate(values)}})
        )

    def formula(self, size: Any) -> Callable[[Sequence[int]], int]:
        expression, originals = self.expression(size), self._originals
        if isinstance(expression, int):
            return lambda values: expression
        if expression in originals:
            place = originals.index(expression)
            return lambda values: values[place]
        return lambda values: int(expression.xreplace(dict(zip(originals, values, strict=True))))
