import contextlib
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxfit as jf
from tests.batching.decays import TIMES, decays, fit

PATIENCE = 180


@contextlib.contextmanager
def host(port, number):
    command = [sys.executable, "-m", "tests.batching.host", str(port), str(number)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("killed", [0, 1], ids=["coordinator", "worker"])
def test_two_processes_agree_with_one_and_neither_outlives_the_other(killed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    alone = jf.batch(fit, in_axes=(None, 0), chunk_size=1)
    with host(port, 0) as first, host(port, 1) as second:
        for number, process in enumerate((first, second)):
            line = next(line for line in process.stdout if line.startswith("answers"))
            whole, local = json.loads(line.removeprefix("answers"))
            np.testing.assert_allclose(whole, alone(TIMES, decays(7)[1]).value, rtol=1e-6)
            expected = np.split(alone(TIMES, decays(8)[1]).value, 2)[number]
            np.testing.assert_allclose(local, expected, rtol=1e-6)
        (first, second)[killed].kill()
        assert (second, first)[killed].wait(timeout=60) != 0
