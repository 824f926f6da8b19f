"""Connections to a job's own ports from something that is not of the job."""

import contextlib
import random
import socket
import struct

import numpy as np
import pytest

import plait
from jobs import listening_addresses, open_sockets, succeed, wait_until

MAGIC = b"plait\r\n\x1a"


def hello(version=7, purpose=0):
    return MAGIC + struct.pack("<IBii", version, purpose, 1, 0) + bytes(16)


STRANGERS = {
    "different secrets": hello() + bytes(32),
    "PLAIT_TOKEN differs": hello(purpose=4) + bytes(32),  # Status is for Unix sockets only.
    "protocol version 99": hello(version=99),
    "does not speak": random.Random(1).randbytes(100_000),
    "speak Plait's protocol": struct.pack("<Q", 2**63) * 100,
    "handshake was not finished": b"",
}


@pytest.mark.parametrize("words", STRANGERS)
def test_a_stranger_is_dropped_with_one_line_and_the_job_goes_on(words):
    def body(words):
        with plait.init() as world:
            world.barrier()
            if world.rank == 0:
                before = open_sockets()
                [own] = listening_addresses()
                address = ("127.0.0.1", int(own.split(":")[1], 16))
                strangers = [socket.create_connection(address) for _ in range(50)]
                for stranger in strangers:
                    with stranger, contextlib.suppress(ConnectionError):
                        stranger.sendall(STRANGERS[words])
                        while stranger.recv(1000):
                            pass
                # Rank 1's knock, with which it asks for a link, may outlast the link's first call.
                wait_until(lambda: open_sockets() <= before)
            assert world.all_reduce(np.array(1)) == 2

    env = {"PLAIT_TRANSPORT": "tcp", "PLAIT_PEER_TIMEOUT": "2"}
    [line] = succeed(2, body, words, env=env)[0].err.splitlines()
    assert "dropped a connection from tcp:127.0.0.1" in line
    assert words in line
