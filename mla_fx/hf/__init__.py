"""Caches and packed checkpoints for `transformers`.

Importing this package imports `transformers`, and registers our quantizer and experts there.
"""

try:
    from mla_fx.hf.caches import FP8Cache, JointCache
    from mla_fx.hf.loading import from_pretrained
    from mla_fx.hf.stacks import convert_experts
except ImportError as error:
    raise ImportError(
        "mla_fx.hf needs transformers 5.15 or later: install the extra `hf`."
    ) from error

__all__ = ["FP8Cache", "JointCache", "convert_experts", "from_pretrained"]
