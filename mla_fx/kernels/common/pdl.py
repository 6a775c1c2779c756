"""Programmatic dependent launch: from sm90, a kernel may start while the one before it ends."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(cuda_arch: tl.constexpr = 90) -> None:
    """Comes before any access to memory."""
    if cuda_arch >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def pdl_launch_dependents(cuda_arch: tl.constexpr = 90) -> None:
    if cuda_arch >= 90:
        tl.extra.cuda.gdc_launch_dependents()
