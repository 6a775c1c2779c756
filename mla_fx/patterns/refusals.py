"""The refusals that are told apart from the rest. A plain one says what the user can mend."""

from mla_fx.algebra.reads import Refusal


class Declined(Refusal):
    """Fusing the site would gain nothing, or cost speed. `mla_fx.strict` accepts that."""


class Unrelated(Refusal):
    """The code is not known to be what we fuse, so nobody is warned."""


class NoLatent(Refusal):
    """No reading of an attention makes its values the keys' latent."""

    def __init__(self, reason: str, is_one_tensor: bool, is_projected: bool) -> None:
        super().__init__(reason)
        self.is_one_tensor = is_one_tensor
        self.is_projected = is_projected  # both the keys' and the values' projection were read


class Training(Refusal):
    """The graph records gradients, so no match was tried."""
