"""Reads a graph as index expressions and pointwise terms. It knows no attention and no MXFP4."""
