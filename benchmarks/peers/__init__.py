"""Peers that cannot be installed beside jaxfit, run in a worker process of another Python.

JAXFIT_PEERS names a Python that has requirements.txt; `make bench` builds one. Without it, these
peers are left out. Each timed call is one round trip over a pipe, and its inputs are sent before
timing starts. The worker's memory is not in the harness's figures.
"""

import atexit
import functools
import os
import pickle
import subprocess
from pathlib import Path


def is_available():
    """Return whether JAXFIT_PEERS names an existing file."""
    return Path(os.environ.get("JAXFIT_PEERS", "")).is_file()


@functools.cache
def _start_worker():
    command = [os.environ["JAXFIT_PEERS"], Path(__file__).with_name("worker.py")]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(worker.communicate)
    return worker


def _send_request(*request):
    worker = _start_worker()
    pickle.dump(request, worker.stdin, protocol=4)
    worker.stdin.flush()
    try:
        return pickle.load(worker.stdout)
    except EOFError:
        raise RuntimeError(
            f"The peer worker exited with status {worker.wait()}; its traceback is above."
        ) from None


def prepare_call(function_name, *args):
    """Call `function_name(*args)` of worker.py, and return a proxy for the function it returns.

    `args` may hold only built-in types and NumPy arrays, since the worker has no JAX.
    """
    return functools.partial(_send_request, "run", _send_request("prepare", function_name, *args))
