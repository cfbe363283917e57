"""Every use of PyTorch's private names, so that a new release of it can break only this file."""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd import profiler as _profiler
from torch.nn.modules import module as _module
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS: list[dict[Any, Any]] = [getattr(_module, "_global" + table) for table in HOOK_TABLES]
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
MODULE_CALL = "_call_impl"
CALL_OVERRIDE = "_compiled_call_impl"  # In a module's `__dict__`, it is called in place of that.
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
# The names in a module's `__dict__` that are PyTorch's machinery, and not the module's settings.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | RNN_CACHES | {CALL_OVERRIDE}
# Of those, the tables that hold neither tensors nor children.
MACHINERY = tuple(
    name
    for name, value in vars(nn.Module()).items()
    if isinstance(value, dict | set) and name not in (PARAMETERS, BUFFERS, CHILDREN)
)

# Operators that run in place of a public function, by name.
PACK, PAD = "_pack_padded_sequence", "_pad_packed_sequence"
FLATTEN_RNN = "_cudnn_rnn_flatten_weight"
CAST = torch.ops.aten._to_copy.default
ADOPT = "aten::lift_fresh.default"
DETACH_SAVED = "aten::detach.default"  # What autograd does to a result that an `autograd.Function` saves.
ASSERT_ALL = "_is_all_true"  # How `torch.distributions` validates. If it fails on a shard, it would on the batch.
MASK_IS_LEFT_ALIGNED = "_nested_tensor_from_mask_left_aligned"

BatchNorm: type[nn.Module] = nn.modules.batchnorm._BatchNorm
Convolution: type[nn.Module] = nn.modules.conv._ConvNd


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, by name. An entry may be None."""
    return module._parameters, module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a module as often as it occurs."""
    return module._modules


def hooks_of(module: nn.Module) -> list[dict[Any, Any]]:
    return [vars(module).get(table, {}) for table in HOOK_TABLES]


def has_pre_hook(module: nn.Module) -> bool:
    return len(module._forward_pre_hooks) > 0


def has_backward_hook(module: nn.Module) -> bool:
    return any(hooks_of(module)[2:]) or any(GLOBAL_HOOKS[2:])


def has_compiled_call(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def drop_compiled_call(module: nn.Module) -> None:
    """A shallow copy must not keep the compiled call of its original."""
    vars(module).pop(CALL_OVERRIDE, None)


def apply_to_own_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, without the children."""
    module._apply(function, recurse=False)
    for table in tensor_tables(module):  # Code that torch 2.11 has compiled looks at a table again only if it changes.
        if isinstance(table, dict):  # That of a TorchScript module is not.
            table[""] = None
            del table[""]


def forget_rnn_weights(rnn: Any) -> None:
    """Make an RNN list its weights anew at its next call."""
    dead: Any = type(None)  # Called, it gives None, as a dead weak reference does.
    rnn._flat_weights = [rnn._parameters.get(name) for name in rnn._flat_weights_names]
    rnn._flat_weight_refs = [dead] * len(rnn._flat_weights)


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def forbid_data_access(tensor: torch.Tensor) -> None:
    """Make a C++ extension raise when it asks a meta tensor for its memory, where it would otherwise crash."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def initialise_lazy(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    module._infer_parameters(module, args, kwargs)


def initialiser_of(module: nn.Module) -> Callable[[], Any] | None:
    """The method that gives a module its initial values. Attention and `nn.Transformer` keep theirs private."""
    found = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return next((method for method in found if callable(method) and not isinstance(method, nn.Module)), None)


def is_lazy(module: nn.Module) -> bool:
    """Whether a lazy module has yet to see its first input."""
    return "_initialize_hook" in vars(module)


def replace_lazy_hook(copy: nn.Module, hook: Callable[..., None]) -> None:
    copy._forward_pre_hooks = copy._forward_pre_hooks.copy()
    copy._forward_pre_hooks[vars(copy)["_initialize_hook"].id] = hook


def parametrization_cache() -> dict[Any, Any]:
    return parametrize._cache


version: Callable[[torch.Tensor], int] = attrgetter("_version")


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def wrapper_tensor(kind: Any, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of a subclass, with no memory of its own."""
    make = torch.Tensor._make_wrapper_subclass
    return make(kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let optimizers and clipping use their foreach operators on a subclass."""
    _foreach_utils._foreach_supported_types.append(kind)
    sys.modules[Optimizer.__module__]._foreach_supported_types.append(kind)


def as_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """Set whether `isinstance` takes a tensor of a subclass for an `nn.Parameter`."""
    vars(tensor).pop(IS_PARAMETER, None)
    if is_parameter and not isinstance(tensor, nn.Parameter):
        vars(tensor)[IS_PARAMETER] = True


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """As `swap_tensors`, but also while earlier results or weak references hold `tensor`, and keeping its hooks."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch.clear_autocast_cache()  # Its weak references would forbid the swap.
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether an ATen operator is defined by others. Only under `inference_mode` does a subclass meet one."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def returns_one_tensor(operator: Any) -> bool:
    return [str(each.type) for each in operator._schema.returns] == ["Tensor"]


def writes_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator's schema says it writes."""
    given = itertools.chain(args, (kwargs.get(formal.name) for formal in operator._schema.arguments[len(args) :]))
    pairs = zip(operator._schema.arguments, given, strict=True)
    return [value for formal, value in pairs if formal.alias_info and formal.alias_info.is_write]


@functools.cache
def returns_fresh_tensors(operator: Any) -> bool:
    schema = operator._schema
    return all(formal.alias_info is None for formal in (*schema.arguments, *schema.returns)) and (
        operator is not torch.ops.aten._unsafe_view.default
    )


@functools.cache
def takes_device(operator: Any) -> bool:
    return any(formal.name == "device" and formal.kwarg_only for formal in operator._schema.arguments)


def operator_namespace(function: Any) -> str | None:
    """`"aten"` for `torch.ops.aten.add`, and None for a function that is not from `torch.ops`."""
    if isinstance(function, torch._ops.OpOverload):
        return function.namespace
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    return None


def saved_tensor_hooks() -> Any:
    """The innermost pair from `saved_tensors_hooks`, as `torch.utils.checkpoint` sets, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Whether `torch.func`, forward-mode differentiation or the JIT tracer is following this thread."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled


def all_keywords(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of a call that `__torch_function__` has intercepted.

    `l1_loss` does not pass its `weight` on, and would silently lose it. It is still in that function's frame.
    """
    kwargs = kwargs or {}
    if function is nn.functional.l1_loss and "weight" not in kwargs:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not function.__code__:
            frame = frame.f_back
        if frame is not None and frame.f_locals.get("weight") is not None:
            return kwargs | {"weight": frame.f_locals["weight"]}
    return kwargs


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextlib.contextmanager
def using_function_modes(modes: list[Any]) -> Iterator[None]:
    for mode in modes:
        torch.overrides._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch.overrides._pop_mode()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return torch._disable_dynamo(function)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which the compiler of torch 2.11 takes to be always true if it sees the call."""
    return torch.compiler.is_exporting()


vars(is_exporting)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing the compiler.


def no_function_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


no_subclass_functions = torch._C.DisableTorchFunctionSubclass
IS_PARAMETER = "_is_param"  # With this attribute, `isinstance` takes a tensor of a subclass for an `nn.Parameter`.


def is_moving_module() -> bool:
    """Whether `Module.to`, or one of its kind, is among the nearest callers."""
    frame: Any = sys._getframe(3)
    for _ in range(4):
        if frame is None or frame.f_code is nn.Module._apply.__code__:
            return frame is not None
        frame = frame.f_back
    return False


def is_checking_devices() -> bool:
    """Whether the caller's caller is the check with which `parameters_to_vector` and its inverse refuse several."""
    return sys._getframe(2).f_code.co_name == "_check_param_device"


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def no_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Sets aside those that are active. Unlike under `no_dispatch_modes`, new ones work."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_custom_backward(node: Any) -> bool:
    """Whether an autograd node is that of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def result_count(node: Any) -> int:
    """How many results the forward of an autograd node had."""
    return len(node._input_metadata)


def autograd_clock() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def is_older(node: Any, clock: int) -> bool:
    return node._sequence_nr() < clock


def saved_tensor_names(node: Any) -> list[str]:
    """The attributes through which a built-in autograd node shows the tensors that it saved."""
    names = () if is_custom_backward(node) else dir(node)
    return [name.removeprefix("_raw") for name in names if name.startswith("_raw_saved_")]


def saved_by(node: Any, name: str) -> Any:
    """An argument that a built-in autograd node has saved."""
    return getattr(node, f"_saved_{name}")


def unpacked_tensor(node: Any, name: str) -> torch.Tensor | None:
    """A tensor that such a node has saved, unchecked; or None if it went through `saved_tensors_hooks`."""
    saved = getattr(node, f"_raw_saved_{name}")
    return saved.data if saved.unpack_hook is None else None


def result_like(node: Any) -> torch.Tensor:
    """An empty tensor like the first result of an autograd node's forward."""
    result = node._input_metadata[0]
    return torch.empty(result.shape, dtype=result.dtype, device="meta")


def running_node() -> Any:
    """The autograd node whose hook this is. A hook that held its node would keep it alive for ever."""
    return torch._C._current_autograd_node()


class KeepsTies(nn.Module):
    """`.to()` makes a new tensor for each place that holds a buffer. Here, one that is tied stays one tensor."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            if id(tensor) not in done:
                done[id(tensor)] = (tensor, fn(tensor))
            return done[id(tensor)][1]

        places = collections.Counter(id(each) for module in self.modules() for each in module._buffers.values())
        buffers = {key for key, number in places.items() if number > 1}
        return super()._apply(once, recurse)


class Facade(nn.Module):
    """Has the children, tensors and `state_dict` keys of the module that it stands in front of."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        share_members(self, module)
        vars(self)["module"] = module

    def train(self, mode: bool = True) -> Self:
        self.training = self.module.train(mode).training
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.module._apply(fn, recurse)
        return self


EXTRA_STATE = _module._EXTRA_STATE_KEY_SUFFIX
SET_GRAD_MODE = "_set_grad_enabled"
UNPICKLE_STORAGE = torch.storage._load_from_bytes
CHECKS = (torch._check, torch._check_index, torch._check_value)  # Each takes a condition, and raises if it is false.
TYPE_INFO = (torch.finfo, torch.iinfo)


def derived_attributes(module: nn.Module) -> list[str]:
    """Those that a hook of the old `weight_norm` computes anew before each call."""
    return [hook.name for hook in module._forward_pre_hooks.values() if type(hook) is WeightNorm]


def is_called_by(function: Callable[..., Any]) -> bool:
    """Whether one of the nearest callers is this function of PyTorch's."""
    code, callers = inspect.unwrap(function).__code__, itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any(frame.f_code is code for frame, _ in callers)


def body_of(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that shows a function mode the calls within it, and not itself.

    `torch.overrides.redispatch_function` does this, but torch 2.11 lacks it.
    """
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open, counting those that switch it off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def in_function_forward() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


def transient_buffers_of(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def never_compiling() -> contextlib.AbstractContextManager[Any]:
    """Within this, what was given to `torch.compile` runs as it is. The compiler is not imported for that."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


class _Dispatched(torch.Tensor):
    """Its tensors always go to Python's dispatcher, and still do once their class is `Tensor` again."""

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def hollow_like(like: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the CPU that has no memory. Outside a dispatch mode, any operator on it raises."""
    make: Any = torch.Tensor._make_wrapper_subclass
    tensor = make(_Dispatched, like.shape, like.stride(), dtype=like.dtype, device="cpu")
    forbid_data_access(tensor)
    tensor.__class__ = torch.Tensor
    return tensor


def view_of_hollow(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that only makes views."""

    def guarded(view: Any) -> torch.Tensor:
        if view is not args[0]:
            view = torch.Tensor._make_subclass(_Dispatched, view)
            view.__class__ = torch.Tensor
        return view

    with no_dispatch_modes():
        result = operator(*args, **kwargs)
        return guarded(result) if isinstance(result, torch.Tensor) else list(map(guarded, result))


def takes_sizes(operator: Any) -> bool:
    """Whether an argument of an ATen operator may be the size of its result."""
    return any("SymInt" in str(formal.real_type) for formal in operator._schema.arguments)


def returns_what_it_writes(operator: Any) -> bool:
    return all(formal.alias_info and formal.alias_info.is_write for formal in operator._schema.returns)


def returns_views(operator: Any) -> bool:
    aliases = [formal.alias_info for formal in operator._schema.returns]
    return any(each and not each.is_write for each in aliases) or operator is torch.ops.aten._unsafe_view.default


def share_members(front: nn.Module, module: nn.Module) -> None:
    """Give `front` the very tables in which `module` keeps its children and tensors, and its present mode."""
    shared = (PARAMETERS, BUFFERS, CHILDREN, "_non_persistent_buffers_set", "training")
    vars(front).update({name: vars(module)[name] for name in shared})


def fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, on_cpu: bool) -> torch.Tensor:
    """The kernel that `scaled_dot_product_attention` picks on a real device, which keeps no table of scores."""
    if on_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


def flatten_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements of all, in one call. For a single tensor this may be a view."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def unflatten_tensors(flat: torch.Tensor, likes: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._C._nn.unflatten_dense_tensors(flat, list(likes))


def copy_tensors(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_to_tensors(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]) -> None:
    torch._foreach_add_(list(targets), list(terms))


def scale_tensors(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # Attributes of a tensor.


def gradient_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    """The table that `register_hook` adds to."""
    tensor.register_hook(lambda grad: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def after_backward(callback: Callable[[], None]) -> None:
    """Call it once the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(node: Any) -> bool:
    """Whether the backward pass that is running adds to the `grad` of the leaf that has this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to say of what `torch.autograd.grad` is to return.
        return False


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running was asked to `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


FAKE_TENSOR_LOG = "torch._subclasses.fake_tensor"


def fake_tensors() -> Any:
    """Within it, new tensors are fake."""
    from torch._subclasses.fake_tensor import FakeTensorMode  # It takes a while to import.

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


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages the module. Its hooks gather weights into lasting state, which no trial could put back."""
    return hasattr(type(module), "_get_fsdp_state")
