"""Key loops for Hopper, in Gluon, where Triton's own pipeline leaves speed unused.

They replace only the loop of `attend.py`, which is their portable twin. Scheduling, addressing,
masks, the softmax and the results are the same functions.
"""
