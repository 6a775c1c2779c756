"""Kernels of the sparse indexer: the relevance of each key, and the top-k of it."""
