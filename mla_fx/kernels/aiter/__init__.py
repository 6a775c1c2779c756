"""The kernel before AITER's attention and the one after it. They run on any GPU."""

LATENT, ROPE = 512, 64  # fixed in AITER's kernels
ROW = LATENT + ROPE
