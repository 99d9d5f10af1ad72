"""Find out whether a model keeps the records of a packed row apart, and whether it adds to the loss.

It keeps them apart if a record gives the same logits after another record as it does alone. Recurrent layers and
convolutions fail that test, and so do models that ignore `position_ids` or build their own mask. The answers depend
only on the model's code, so we run that code with small stand-ins for the weights, which takes seconds at any size.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import torch_compat
from shardwise.base.torch_compat import TorchDispatchMode
from shardwise.hf.model import open_config
from shardwise.ir.graph import Op, aten

TERMS = 16  # of each sum in a matmul with a weight
FIRST, SECOND = 5, 6  # tokens in the two records
TOLERANCE = 1e-3
_MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default)


class _ShortMatmuls(TorchDispatchMode):
    """Keeps only the first terms of a matmul with a weight. Which tokens depend on which stays as it was."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._address = noise.untyped_storage().data_ptr()

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._address

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_compat.schema(op).is_mutable and isinstance(args[0], Tensor) and self._is_weight(args[0]):
            return args[0]  # some models rescale their weights, and ours all share one piece of memory
        if op in _MATMULS and any(map(self._is_weight, args[-2:])):
            args = *args[:-2], args[-2][..., :TERMS], args[-1][..., :TERMS, :].contiguous()
        return op(*args, **(kwargs or {}))


class Behaviour(NamedTuple):
    """An auxiliary loss, such as a router's, is taken over all tokens that `attention_mask` shows."""

    keeps_records_apart: bool
    has_auxiliary_loss: bool


@functools.cache  # a comparison of machines asks once for each
def behaviour_of(name: str, revision: str | None) -> Behaviour:
    model: Any = open_config(name, "float32", revision)
    generator = torch.Generator().manual_seed(0)
    empty = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_meta]
    size = max(sum(tensor.shape) for tensor in empty) + 1024
    noise = torch.randn(size, generator=generator) / TERMS**0.5
    for number, tensor in enumerate(empty):
        stand_in = noise.as_strided(tensor.shape, [1] * tensor.ndim, number * 37 % 1024)
        if tensor.ndim == 1:  # near one, so that norms and gates let everything through
            stand_in = 1 + stand_in
        stand_in = stand_in if tensor.is_floating_point() else torch.zeros_like(tensor, device="cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(stand_in, False) if is_parameter else stand_in)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.data = module.bias.data - 1
    # Special tokens, such as those that stand for an image, lie at the two ends of a vocabulary.
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary // 3, vocabulary * 2 // 3 + 1, (1, FIRST + SECOND), generator=generator)
    model.config._experts_implementation = "eager"  # it uses plain matmuls
    with torch.no_grad(), _on_one_thread(), _ShortMatmuls(noise):
        return Behaviour(_keeps_records_apart(model, ids), _has_auxiliary_loss(model, ids))


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """The ops are small, so on a busy machine several threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _has_auxiliary_loss(model: Any, ids: Tensor) -> bool:
    try:
        output = model(input_ids=ids, labels=ids, use_cache=False)
    except Exception:  # the first step will name the cause
        return False
    plain = nn.functional.cross_entropy(output.logits[0, :-1].float(), ids[0, 1:])
    return getattr(output, "aux_loss", None) is not None or not torch.isclose(output.loss, plain, rtol=1e-5)


def _keeps_records_apart(model: Any, ids: Tensor) -> bool:
    restarted = torch.arange(SECOND)

    def second_record(start: int, positions: Tensor) -> Tensor:
        output = model(input_ids=ids[:, start:], position_ids=positions[None], use_cache=False)
        return output.logits[0, -SECOND:]

    try:
        alone = second_record(FIRST, restarted)
        packed = second_record(0, torch.cat([torch.arange(FIRST), restarted]))
        joined = second_record(0, torch.arange(FIRST + SECOND))
    except Exception:  # a model that cannot take a packed row is given one record in each
        return False
    # The measure is how much the first record matters when the two are one text.
    return bool((packed - alone).abs().max() < TOLERANCE * (joined - alone).abs().max())
