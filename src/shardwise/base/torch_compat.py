"""The private names of torch that Shardwise uses. A new release may move any of them, and then only this file changes.

ATen ops whose names start with an underscore are not here. They are what a graph consists of.
"""
# ruff: noqa: F401

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import get_decompositions
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

DYNAMO, FAKE_TENSOR_LOG = "torch._dynamo", "torch._subclasses.fake_tensor"  # a module, and a logger

NO_FAKE_RESULT = DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException
NO_TORCH_FUNCTION, PARAMETER_MARK = torch._C._disabled_torch_function_impl, "_is_param"
SUBCLASS_KEY = torch._C.DispatchKey.PythonTLSSnapshot  # comes before autocast and autograd
DDP_PROBE = "_ddp_params_and_buffers_to_ignore"  # the attribute of a model that DDP reads first
# Functions that are patched, each as its owner and its name.
RUN_BACKWARD, CHECK_TENSOR_ALL = (torch.autograd, "_engine_run_backward"), (torch, "_check_tensor_all_with")
DETECT_CAUSAL_MASK = nn.modules.transformer, "_detect_is_causal_mask"
TOTAL_NORM = nn.utils.clip_grad, nn.utils.clip_grad._get_total_norm.__name__
CLIP_WITH_NORM = nn.utils.clip_grad, nn.utils.clip_grad._clip_grads_with_norm_.__name__

foreach_copy_, int_mm, scaled_mm = torch._foreach_copy_, torch._int_mm, torch._scaled_mm
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
wrapper_tensor, parse_to, call_module = (
    Tensor._make_wrapper_subclass,
    torch._C._nn._parse_to,
    nn.Module._call_impl,
)
get_data, set_data = vars(torch._C.TensorBase)["data"].__get__, vars(torch._C.TensorBase)["data"].__set__
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
is_in_functorch = torch._C._are_functorch_transforms_active
without_python_dispatch = torch._C._DisableTorchDispatch
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
has_kernel, has_kernel_for = torch._C._dispatch_has_kernel, torch._C._dispatch_has_kernel_for_dispatch_key
dispatch_dump, storage_at = torch._C._dispatch_dump, torch._C._construct_storage_from_data_pointer
node_of: Callable[[Tensor], Any] = torch._C.TensorBase.grad_fn.__get__  # type: ignore[union-attr]
AccumulateGrad, AliasBackward = torch._C._functions.AccumulateGrad, torch._C._functions.AliasBackward0  # type: ignore[attr-defined]
saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
count_dispatch_modes = torch._C._len_torch_dispatch_stack
current_autograd_node, next_autograd_number = torch._C._current_autograd_node, torch.autograd._get_sequence_nr
is_onednn_enabled, set_onednn_enabled = torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled
has_vnni = torch.cpu._is_vnni_supported


def schema(op: Any) -> Any:
    return op._schema


def module_of(definition: CustomOpDef) -> str:
    return definition._init_fn.__module__


def overload_of(definition: CustomOpDef) -> OpOverload:
    return definition._opoverload


def backend_functions(definition: CustomOpDef) -> Mapping[Any, Callable[..., Any]]:
    return definition._backend_fns


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def function_of_node(kind: type) -> type | None:
    """The `autograd.Function` whose nodes are of this kind."""
    return getattr(kind, "_forward_cls", None)


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def autograd_number(node: Any) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int:
    """It rises with each write. A tensor that was made in inference mode has none."""
    return tensor._version


def storage_id(storage: torch.UntypedStorage) -> int:
    """Also for fake and meta tensors, which have no address."""
    return storage._cdata


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def mark_as_parameter(tensor: Tensor) -> None:
    """`isinstance` then takes a subclass's tensor for a parameter."""
    vars(tensor)[PARAMETER_MARK] = True


_use_count = Tensor._use_count  # type: ignore[attr-defined]


def is_held_by_python(reference: "weakref.ref[Tensor]") -> bool:
    """While C++ shares a tensor, it holds one reference to its Python object."""
    tensor = reference()
    return tensor is not None and sys.getrefcount(tensor) - (_use_count(tensor) > 1) > _LOCAL_REFERENCES


def _local_references() -> int:
    tensor = object()
    return sys.getrefcount(tensor)


_LOCAL_REFERENCES = _local_references()


def is_shared_in_cpp(tensor: Tensor) -> bool:
    return _use_count(tensor) > 1


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_aliases(tensor: Tensor) -> bool:
    """The tensor and Python's object for its storage each count once."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """As `torch.utils.swap_tensors`, but the tensor keeps its gradient hooks, and weak references are no obstacle."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = vars(other), vars(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    for name, kept in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if kept is not None and tensor.requires_grad:
            setattr(tensor, name, kept)


def set_gradient(tensor: Tensor, gradient: Tensor) -> None:
    """Unless it does not fit. A handle says that it is on any device, but to C++ it is on the CPU."""
    if gradient.shape == tensor.shape and vars(torch._C.TensorBase)["device"].__get__(gradient) == vars(
        torch._C.TensorBase
    )["device"].__get__(tensor):
        tensor.grad = gradient


def as_subclass(kind: type, tensor: Tensor) -> Tensor:
    return Tensor._make_subclass(kind, tensor)


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def is_composite(op: OpOverload) -> bool:
    """Whether autograd would take the op apart for a tensor on the CPU."""
    has_own = any(has_kernel_for(op.name(), key) for key in ("CPU", "CompositeExplicitAutograd"))
    return has_kernel_for(op.name(), "CompositeImplicitAutograd") and not has_own


def awaits_cpu_autocast(keys: Any) -> bool:
    return keys.has(torch._C.DispatchKey.AutocastCPU)


def is_python_dispatch_off() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


@cache
def _default_keys() -> tuple[Any, Any]:
    with ThreadPoolExecutor(1) as thread:
        included = thread.submit(torch._C._dispatch_tls_local_include_set).result()
        return included, thread.submit(torch._C._dispatch_tls_local_exclude_set).result()


@contextmanager
def default_dispatch(has_gradients: bool) -> Iterator[None]:
    """Dispatch as in a new thread, without modes, autocast or inference mode."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with (
            torch._C._InferenceMode(False),
            torch._C._ForceDispatchKeyGuard(*_default_keys()),
            torch._C.DisableTorchFunction(),
        ):
            torch._C._set_grad_enabled(has_gradients)
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def module_call(module: nn.Module) -> Any:
    """What `module(...)` runs in place of its usual call, if anything. Copies and pickles of the module lack it."""
    return vars(module).get("_compiled_call_impl")


def set_module_call(module: nn.Module, call: Any) -> None:
    vars(module).pop("_compiled_call_impl", None)
    vars(module).update({"_compiled_call_impl": call} if call else {})


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    return [
        *nn.modules.module._global_forward_pre_hooks.values(),
        *nn.modules.module._global_forward_hooks.values(),
    ]


REGISTRIES = {name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set)}


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module whose attributes, weights, children and hooks can be replaced without changing the original."""
    twin = object.__new__(type(module))
    own = {name: vars(module)[name].copy() for name in REGISTRIES}
    vars(twin).update(vars(module), **own)
    return twin


def share_pre_hooks(twin: nn.Module, module: nn.Module) -> None:
    twin._forward_pre_hooks = module._forward_pre_hooks
    twin._forward_pre_hooks_with_kwargs = module._forward_pre_hooks_with_kwargs


def own_parameters_and_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return {**module._parameters, **module._buffers}


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a state dict has the module's parameter or buffer of this name."""
    return name not in module._non_persistent_buffers_set


def without_compile_wrapper(model: nn.Module) -> nn.Module:
    return model._modules.get("_orig_mod") or model


def mark_stepped(optimizer: optim.Optimizer) -> None:
    """A scheduler warns unless it finds this mark."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def without_cpu_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def determinism() -> tuple[bool, bool, bool, bool]:
    """The arguments of `set_determinism` that are in force."""
    is_on, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return (
        is_on,
        only_warns,
        torch._C._get_deterministic_fill_uninitialized_memory(),
        torch._C._get_cudnn_benchmark(),
    )


def set_determinism(is_on: bool, only_warns: bool, fills_memory: bool, times_convolutions: bool) -> None:
    """The public function would import Inductor."""
    torch._C._set_deterministic_algorithms(is_on, warn_only=only_warns)
    torch._C._set_deterministic_fill_uninitialized_memory(fills_memory)
    torch._C._set_cudnn_benchmark(times_convolutions)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def symmetric_memory() -> Any:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def new_shape_env() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # it imports SymPy

    return ShapeEnv(duck_shape=False)


def new_symbol(shape_env: Any, hint: float) -> Any:
    """A `SymInt`, or a `SymFloat` for a float."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"size{len(shape_env.var_to_sources)}")
    if type(hint) is int:
        symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return shape_env.create_symintnode(symbol, hint=hint, source=source)
    symbol = shape_env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
    return shape_env.create_symfloatnode(symbol, hint=hint, source=source)


def expression_of(number: Any) -> Any:
    """Before any replacement, which would hide a guard."""
    return number.node._expr


def inductor_compile(
    module: torch.fx.GraphModule, examples: Sequence[Tensor], options: dict[str, Any]
) -> Any:
    from torch import _guards, _inductor  # it takes a second

    fake = next((example for example in examples if isinstance(example, FakeTensor)), None)
    # Its caches look for the symbols' guards in this context.
    with _guards.tracing(_guards.TracingContext(fake.fake_mode)) if fake is not None else nullcontext():
        return _inductor.compile(module, list(examples), options=options)


@contextmanager
def early_starts() -> Iterator[dict[str, Any]]:
    """Inductor's options for programmatic dependent launch. Within the block, each kernel first lets the next one start
    and waits for the earlier ones. Inductor's own places for those two steps would end the overlap at each kernel."""
    from torch._inductor.codegen.triton import TritonKernel

    kind: Any = TritonKernel
    usual = kind._filter_pdl

    def at_the_start(kernel: Any, code: Any) -> None:
        usual(kernel, code)
        if kernel._enable_pdl_codegen():
            code._lines[:0] = kernel.GDC_LAUNCH, kernel.GDC_WAIT

    kind._filter_pdl = at_the_start
    try:
        yield {"triton.enable_pdl": True}
    finally:
        kind._filter_pdl = usual
