"""Run an op at once, on plain copies of its handles. That serves every op which no graph can hold."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.handle import Handle, retarget, view_of, wrap
from shardwise.capture.links import memory_id
from shardwise.capture.modes import THREAD, isolated
from shardwise.capture.signature import CPU, meta_of, written_by
from shardwise.ir.graph import Op, aten, leaves, tensors_in

if TYPE_CHECKING:
    from shardwise.capture.tape import Tape


def is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return (
        is_plain
        and not torch_compat.is_functorch_wrapper(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def wants_meta(kwargs: Any) -> bool:
    return bool(kwargs and kwargs.get("device") and kwargs["device"].type == "meta")


def _mapped(function: Any, item: Any) -> Any:
    if isinstance(item, (tuple, list)):
        return type(item)([_mapped(function, part) for part in item])
    return (
        {key: _mapped(function, part) for key, part in item.items()} if type(item) is dict else function(item)
    )


def _is_only_a_shape(op: Op, args: Any, kwargs: Any, tensor: Tensor) -> bool:
    """Whether the op overwrites the tensor with random numbers, or takes only its shape."""
    name, is_first = op.overloadpacket.__name__, bool(args) and tensor is args[0]
    is_drawn = torch.Tag.nondeterministic_seeded in op.tags and name.endswith("_")
    is_alone = sum(other is tensor for other in tensors_in((args, kwargs))) == 1
    return is_first and is_alone and (is_drawn or name.endswith("_like") or name.startswith("new_"))


def run(tape: "Tape", op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, scope = tensors_in((args, kwargs)), THREAD.scope
    tape.has_read |= scope is not None
    THREAD.latest_node = torch_compat.next_autograd_number() - 1  # no record stands for it
    handles = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Handle)}
    plain = [tensor for tensor in tensors if id(tensor) not in handles]
    for tensor in plain if scope else ():
        if is_dense(tensor):
            scope.write_back(memory_id(tensor))
    label = next((view_of(h).device for h in handles.values() if view_of(h).device.type == "cuda"), CPU)
    generators = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Generator)]
    devices = [generator.device for generator in generators]
    devices += [tensor.device for tensor in plain if tensor.ndim or tensor.is_cuda]
    is_random = torch.Tag.nondeterministic_seeded in op.tags or op.namespace == "c10d"
    device = next(iter(devices), label if is_random and not scope else CPU)
    copies = {}
    for key, handle in handles.items():
        view = view_of(handle)
        if _is_only_a_shape(op, args, kwargs, handle) or device.type == "meta":
            with isolated():
                copies[key] = view.meta.empty(device)
        else:
            (copies[key],) = view.storage.tape.contents([view], device)
    if kwargs.get("device") and is_random and device.type != "cpu":
        kwargs = kwargs | {"device": device}
    metas = {key: (copy.shape, copy.stride()) for key, copy in copies.items()}
    with isolated(), torch_compat.below_autograd():
        given = _mapped(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        returned = op(*given[0], **given[1])
        # A collective's schema does not say what it writes to, and its work goes on in the background.
        for work in (leaf for leaf in leaves(returned) if op.namespace == "c10d" and hasattr(leaf, "wait")):
            work.wait()
    written = tensors if op.namespace == "c10d" else written_by(op, args, kwargs)
    for tensor in {id(tensor): tensor for tensor in written}.values():
        if id(tensor) in handles:
            view, copy = view_of(tensor), copies[id(tensor)]
            owner = view.storage.tape
            if (copy.shape, copy.stride()) == metas[id(tensor)] and op.overloadpacket is not aten.set_:
                owner.write(view, owner.from_host(copy))
            else:
                retarget(tensor, owner.new_view(owner.from_host(_own(copy)), view.device))
        elif known := tape.weight_mirrors.get(id(tensor)) or tape.mirrors.get(id(tensor)):
            known.storage.link.version = None
    originals = {id(copies[key]): handle for key, handle in handles.items()} | {id(t): t for t in plain}

    def result(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) in originals:
            return originals.get(id(leaf), leaf)
        if (
            not is_dense(leaf)
            or not all(map(is_dense, plain))
            or not (scope or leaf.requires_grad or handles)
        ):
            return leaf
        return wrap(tape.new_view(tape.from_host(_own(leaf)), scope.device if scope else label))

    return _mapped(result, returned)


def _own(tensor: Tensor) -> Tensor:
    with isolated():
        is_whole = tensor.untyped_storage().nbytes() == meta_of(tensor).nbytes and not tensor.is_conj()
        return tensor if is_whole else tensor.resolve_conj().clone()
