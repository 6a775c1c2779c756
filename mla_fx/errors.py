"""What users catch and filter."""


class MlaFxWarning(UserWarning):
    """The class of all our warnings."""


class ExecutorError(RuntimeError):
    """The executor that the user forced cannot run the problem."""


class NothingRewritten(RuntimeError):
    """`mla_fx.strict` is set, and a graph was left as it was."""
