"""Undoes what Ray 2.61 does to a worker's process, since the ranks would inherit it.

Ray expects many small workers on a node, and holds each of them back. Ours starts all the work that the node is for.
"""

import contextlib
import os
import signal
from pathlib import Path

import psutil

_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")


def undo_rays_changes() -> None:
    """Call it in the worker, on the thread that starts the ranks."""
    at_start = psutil.Process().environ()  # The node's own variables, and those of the job's runtime_env.
    for name in _SET_BY_RAY:
        if name in at_start:
            os.environ[name] = at_start[name]
        else:
            os.environ.pop(name, None)
    # A rank stops on SIGINT, and Neuron's compiler needs it to release its locks.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # Ray makes its workers the kernel's first choice when memory runs out, whichever process has taken it.
    with contextlib.suppress(OSError):
        of_the_node = Path(f"/proc/{os.getppid()}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(of_the_node)
