"""Lists the sockets on which a test's processes listen."""

import contextlib
import ipaddress
import time

import psutil


def listening_addresses():
    """Those of every process that this test has started, the fork server's ranks included."""
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            addresses |= {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return addresses


def assert_only_loopback(addresses):
    hosts = {address.ip.removeprefix("::ffff:") for address in addresses}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), addresses


def watched(job):
    """Waits for a job to end, and checks that it has listened only on loopback."""
    seen = set()
    while job.process.poll() is None:
        seen |= listening_addresses()
        time.sleep(0.1)
    assert_only_loopback(seen)
    return job
