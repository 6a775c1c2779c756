"""The refusals that ask nothing of the user. Any other says what to mend."""

from mla_fx.patterns.indexing import Refusal


class Declined(Refusal):
    """The site could be fused, and is faster as it is. `mla_fx.strict` accepts that."""
