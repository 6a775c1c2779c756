"""`python -m mla_fx check`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from mla_fx.selfcheck.command import check


def _device(name: str) -> torch.device:
    kind, colon, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise argparse.ArgumentTypeError(f"{name!r} is not cpu, cuda or cuda:N; AMD GPUs are cuda")
    if int(number or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"there is no {name}: torch sees {count} GPUs")
    return torch.device("cuda", int(number or 0))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mla_fx")
    summary = "say which executors are usable here, and run each against a reference"
    commands = parser.add_subparsers(required=True, metavar="check")
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    command.add_argument(
        "--time", action="store_true", help="also time the benchmarks' decodes and linears"
    )
    given = parser.parse_args(arguments)
    return 0 if check(given.device, given.time) else 1


if __name__ == "__main__":
    sys.exit(main())
