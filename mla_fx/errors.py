"""What users catch and filter. `ExecutorError` is with the executors."""


class MlaFxWarning(UserWarning):
    """The class of all our warnings."""


class NothingRewritten(RuntimeError):
    """`mla_fx.strict` is set, and a graph was left as it was."""
