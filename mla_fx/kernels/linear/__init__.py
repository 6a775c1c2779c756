"""One GEMM for linears and routed experts.

`pipelined` is the kernel for MXFP4 weights and 16-bit activations on NVIDIA GPUs, and `specialized`
the one for large linears on sm90, with `reordering` before it and `fragments` after. `portable`
computes the same on any GPU and in the interpreter, and also takes plain weights. All find their
operands through `tiles`, for which `routing` sorts rows by expert. `tilings` and `routed_tilings`
choose the kernel and its settings.
"""
