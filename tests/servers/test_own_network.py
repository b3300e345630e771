"""The namespace in which the servers run."""

import socket

import pytest

from tests.support.servers import own_network

pytestmark = pytest.mark.servers


def test_it_has_only_loopback_and_is_left_again():
    interfaces = socket.if_nameindex()
    with socket.create_server(("127.0.0.1", 0)) as outside, own_network():
        assert "eth0" not in dict(socket.if_nameindex()).values()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(outside.getsockname())
    assert socket.if_nameindex() == interfaces
