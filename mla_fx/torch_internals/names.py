"""Private names of PyTorch that the rest of the package uses as they are."""

# ruff: noqa: F401

import torch
from torch import _assert_async as assert_async
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass
from torch._C import _is_alias_of as shares_storage  # type: ignore[attr-defined]
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

# Several times faster than their public twins. A CPU build has neither.
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
