"""One GEMM for linears and routed experts.

`pipelined` is the kernel for MXFP4 weights and 16-bit activations on NVIDIA GPUs. `portable`
computes the same on any GPU and in the interpreter, and also takes plain weights. Both find their
operands through `tiles`, for which `routing` sorts rows by expert. `tilings` and `routed_tilings`
choose between the two, and their settings.
"""
