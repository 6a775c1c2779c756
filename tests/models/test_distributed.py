"""Two processes on gloo, over the loopback address."""

import os
import re
import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("script", "rewrites", "tolerance"),
    [("tests/models/tensor_parallel.py", 2, 2e-5), ("examples/sharded_cache.py", 1, 5e-3)],
)
@pytest.mark.sweep
def test_each_rank_is_rewritten_and_right(script, rewrites, tolerance):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.getcwd(),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, script],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [process.communicate(timeout=600)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0]
    for text in printed:
        count, error = re.search(r"(\d+) rewritten, relative error (\S+)", text).groups()
        assert int(count) == rewrites
        assert float(error) < tolerance
