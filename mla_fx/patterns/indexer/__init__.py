"""Reads a sparse indexer: the relevance of each key, and the top-k that picks among them."""
