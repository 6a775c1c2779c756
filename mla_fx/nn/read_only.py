"""A tensor that raises when it is written to, for a copy where the write would be lost."""

from typing import Any

import torch
from torch import Tensor

from mla_fx.torch_internals import count_of_writes
from mla_fx.torch_internals.names import DisableTorchFunctionSubclass, tree_leaves, tree_map_only

FROZEN = (
    "the weight of a packed MXFP4 layer cannot be changed. Leave an adapter unmerged, or change "
    "the unpacked layer and pack it afterwards"
)


class _ReadOnly(Tensor):
    """Its views are read-only too. Whatever else is computed from it is an ordinary tensor."""

    _is_hf_initialized = True  # or transformers would fill it with random values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(FROZEN)
        ours = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with DisableTorchFunctionSubclass():
            before = list(map(count_of_writes, ours))
            result = func(*args, **(kwargs or {}))
            if list(map(count_of_writes, ours)) != before:
                raise RuntimeError(FROZEN)

            def guard(tensor: Tensor) -> Tensor:
                is_view = type(tensor) is Tensor and tensor.layout == torch.strided
                storage = tensor.untyped_storage() if is_view else None
                is_view = any(storage is other.untyped_storage() for other in ours)
                return _guarded(tensor) if is_view else tensor

            return tree_map_only(Tensor, guard, result)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def read_only(tensor: Tensor) -> Tensor:
    """A traced graph gets the tensor itself, so that the pass can match what made it."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return tensor
    return _guarded(tensor)


def _guarded(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor does not count its writes
        return (tensor.clone() if tensor.is_inference() else tensor).as_subclass(_ReadOnly)
