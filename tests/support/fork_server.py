"""Runs a Python module in a fork of an interpreter that has imported torch and the trainer, which takes seconds.

    python -u -m tests.support.fork_server SOCKET

A process that the trainer starts calls `hand_over`, and stays behind as a proxy for the fork: it passes signals on, and
ends as the fork does. The entrypoint, torchrun and the ranks all run their own code, unchanged.

A fork hides what happens while the libraries are imported, what reads a variable at that time, the exit of the
interpreter, and each rank's own hash seed. The forks are not descendants of the command either. So a test of start-up,
or one that looks for the ranks' processes, does not use it.
"""

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import runpy
import signal
import socket
import socketserver
import sys
import threading
import traceback
from pathlib import Path

ADDRESS = "TEST_FORK_SERVER"
_PRELOADED = [
    "omegaconf",
    "psutil",
    "rich.progress",
    "tensorboard.summary.writer.record_writer",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor",
    "trainer.backends.native.groups",
    "trainer.loop.precompile",
    "trainer.loop.timed",
    "trainer.loop.train",
]
# NxD itself is left to the fork, because the stand-ins that come before it read the rank's variables.
_FOR_NXD = ["torch_xla", "peft", "torch.utils.cpp_extension"]
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


def hand_over(module):
    """Runs `python -m module` with this process's arguments, variables, folder and streams. It does not return."""
    request = {"module": module, "environ": dict(os.environ), "cwd": str(Path.cwd())}
    request |= {name: getattr(sys, name) for name in ("argv", "orig_argv", "path")}
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # Until there is a fork to pass them to.
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("r") as replies:
        connection.connect(os.environ[ADDRESS])
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        pid = int(replies.readline())

        def forward(number, _frame):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in _FORWARDED:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
        status = int(replies.readline())
    if -status in _FORWARDED:
        signal.signal(-status, signal.SIG_DFL)
    if status < 0:
        signal.raise_signal(-status)
    os._exit(status)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        streams = socket.recv_fds(self.connection, 1, 3)[1]
        request = json.loads(self.rfile.readline())
        if not (pid := os.fork()):
            os.close(self.connection.fileno())
            os._exit(_run(streams, **request))

        def end_with_the_proxy():
            with contextlib.suppress(OSError):
                self.connection.recv(1)
            os.kill(pid, signal.SIGKILL)

        threading.Thread(target=end_with_the_proxy, daemon=True).start()
        with contextlib.suppress(OSError):  # The proxy may have died in the queue.
            self.wfile.write(b"%d\n" % pid)
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Not reaped, so that its id cannot be reused.
        with contextlib.suppress(OSError):
            self.wfile.write(b"%d\n" % (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status))


def _run(streams, module, argv, orig_argv, path, environ, cwd):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ | {ADDRESS: ""})
    sys.argv[:], sys.orig_argv[:], sys.path[:] = argv, orig_argv, path
    try:
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")  # With no address, it plants its faults and hands nothing over.
        os.environ[ADDRESS] = environ[ADDRESS]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = max_children = 128
    owner = os.getppid()

    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.owner:
            os._exit(0)


def main():
    server = _Server(sys.argv[1], _Handler)  # First, so that requests can wait in its queue during the imports.
    gc.disable()
    for name in (_FOR_NXD if importlib.util.find_spec("torch_xla") else []) + _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    server.serve_forever()


if __name__ == "__main__":
    main()
