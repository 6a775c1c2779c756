"""Recognises a softmax by algebra, however it is written out.

Weights are a softmax if their form (see `forms`) comes to exp(t * S - L), or to exp(S - L') with a
sink. A log-sum-exp is a multiple of L or of L', and the largest logit one of M or of M'.
"""

from mla_fx.patterns.attention.softmax import arithmetic, guards, reductions
from mla_fx.patterns.attention.softmax.evaluation import Softmax

__all__ = ["Softmax", "arithmetic", "guards", "reductions"]  # the modules register their rules
