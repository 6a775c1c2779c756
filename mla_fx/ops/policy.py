"""The user's options, as far as they reach a kernel launch. A call has them among its fields."""

from typing import Any, NamedTuple, TypeVar

EXECUTORS = ("aiter", "triton", "torch")  # in the order that "auto" tries them
PRECISIONS = ("full", "fast")

Call = TypeVar("Call", bound=Any)


class Policy(NamedTuple):
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False


def policy_of(call: Any) -> Policy:
    return (
        Policy(call.executor, call.precision, call.autotune)
        if "executor" in call._fields
        else Policy()
    )


def with_policy(call: Call, *policy: Any) -> Call:
    return call._replace(**Policy(*policy)._asdict())


def check_policy(function: str, executor: str, precision: str) -> None:
    if executor != "auto" and executor not in EXECUTORS:
        raise ValueError(f"{function}: executor is {executor!r}, not 'auto' or one of {EXECUTORS}")
    if precision not in PRECISIONS:
        raise ValueError(f"{function}: precision is {precision!r}, not one of {PRECISIONS}")
