"""torchrun, as the entrypoint needs it: `python -m trainer.torchrun TORCHRUN_ARGUMENTS NODE_FOLDER`.

On a signal, plain torchrun kills its workers after 30 s, saved or not. On a failure, it prints each worker's error.
And its store listens on every interface, even where the job's address is loopback.
"""

import argparse
import gc
import logging
import os
import socket
import sys
import threading
import traceback
import uuid
from pathlib import Path

from trainer.distributed.control import NodeFolder, Outcome, on_stop_signal
from trainer.errors import Status, is_lost_connection
from trainer.storage.folder import LocalFolder
from trainer.util import console

LAUNCHER = -1  # torchrun's own failure is reported as this rank's.
_LOOPBACK = "127.0.0.1"


def main() -> None:
    folder = NodeFolder(Path(sys.argv[-1]))
    console.guard_streams()
    on_stop_signal(lambda _number: folder.request_stop())
    folder.die_with_entrypoint()
    # torchrun installs its signal handlers only when it runs on the main thread.
    launcher = threading.Thread(target=_launch, args=[folder], name="torchrun")
    launcher.start()
    launcher.join()


def _launch(folder: NodeFolder) -> None:
    status = Status.FAILED
    try:
        logging.disable(logging.ERROR)
        gc.disable()  # Collecting only slows the import down.
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        gc.freeze()
        gc.enable()
        options = run.parse_args(sys.argv[1:])
        _store = _open_store_on_loopback(options)  # It serves for as long as this name refers to it.
        try:
            run.run(options)
            status = Status.DONE
        except ChildFailedError as error:
            for rank, failure in error.failures.items():
                name = folder.file(rank, "exit").name
                LocalFolder(str(folder.path)).write(name, b"%d" % failure.exitcode, durable=False)
    except BaseException as error:
        folder.report(LAUNCHER, Outcome(status, _describe(error), retry=True))
    finally:
        os._exit(status)


def _describe(error: BaseException) -> str:
    """Describes the error that is being handled. Only one that nothing explains keeps its traceback."""
    if isinstance(error, OSError) or is_lost_connection(error):
        return f"torchrun failed: {error}".splitlines()[0]
    return f"torchrun failed.\n{traceback.format_exc().strip()}"


def _open_store_on_loopback(options: argparse.Namespace) -> object:
    """Starts the store of a job that stays on this host, and writes its port into `options`. Otherwise does nothing.

    torchrun has no option for the address on which it listens. But its static rendezvous asks for a `multi_tenant`
    store, and so shares one that this process already runs on that port.
    """
    from torch.distributed import TCPStore

    if options.node_rank != 0 or options.master_addr not in (_LOOPBACK, "localhost"):
        return None
    if options.master_port == 0:
        options.rdzv_id = str(uuid.uuid4())  # As with --standalone, so that two jobs on one host differ.
    server = socket.create_server((_LOOPBACK, options.master_port), backlog=socket.SOMAXCONN)
    options.master_port = server.getsockname()[1]
    return TCPStore(
        _LOOPBACK,
        options.master_port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=server.detach(),
    )


if __name__ == "__main__":
    main()
