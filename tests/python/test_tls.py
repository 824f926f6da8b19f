"""Encrypted links and gRPC."""

import os
import socket
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

import plait
from jobs import PLAIT, launch, run, succeed
from workers import W0, W1, on

OFF = dict.fromkeys(["PLAIT_TLS_CA", "PLAIT_TLS_CERT", "PLAIT_TLS_KEY"], "")


def under(settings):
    return ["env", *(f"{name}={value}" for name, value in settings.items())]


def test_a_job_on_two_hosts(hosts, authority):
    def body():
        with plait.init() as world:
            assert (world.all_reduce(np.full(3_000_000, world.rank)) == 3).all()
            assert world.split(color=0).all_gather(np.array([world.rank])).tolist() == [0, 1, 2]

    own = [under(authority("ca").settings(f"rank{rank}")) for rank in range(3)]
    succeed(
        3, body, env={"MASTER_ADDR": "192.0.2.1"}, prefix=lambda n: [*hosts.enter(n % 2), *own[n]]
    )


def join():
    plait.init(timeout=120)


@pytest.mark.parametrize("case", ["foreign", "untrusted", "plain", "only one"])
def test_a_rank_with_the_wrong_settings_is_refused_by_name(hosts, authority, tmp_path, case):
    first, second = authority("ours").settings("first"), authority("theirs").settings("second")
    why = '"CN=first", issued by "CN=ours", is refused'
    if case == "untrusted":
        both = tmp_path / "both.pem"
        both.write_text(authority("ours").file.read_text() + authority("theirs").file.read_text())
        second["PLAIT_TLS_CA"], why = str(both), "the other side refuses this one's certificate"
    elif case == "plain":
        second, why = OFF, "the other side uses TLS"
    elif case == "only one":
        first, why = OFF, "the other side does not use TLS"
    settings = [under(first), under(second)]
    [outcome] = launch(
        2,
        join,
        env={"MASTER_ADDR": "192.0.2.1"},
        prefix=lambda n: hosts.enter(n) + settings[n],
        wait_for=[1],
    )
    assert "MismatchError" in outcome.err
    assert why in outcome.err


def test_ranks_that_share_a_store_must_agree_on_tls(authority):
    own = [under(OFF), under(authority("ca").settings("own"))]
    for outcome in launch(2, join, prefix=lambda rank: own[rank], wait_for=[0]):
        assert "rank 1 uses TLS and rank 0 does not" in outcome.err


def test_bad_settings_are_refused_at_once(authority):
    good = authority("ca").settings("good")
    for settings, why in [
        (
            authority("ca").settings("old", days=-1),
            '"CN=old", issued by "CN=ca", is refused: certificate has expired',
        ),
        (good | {"PLAIT_TLS_KEY": ""}, "PLAIT_TLS_KEY is not set"),
        (good | {"PLAIT_TRANSPORT": "ucx"}, "cannot be encrypted"),
    ]:
        for command in ([PLAIT, "worker"], [sys.executable, "-c", "import plait; plait.init()"]):
            assert why in run(*command, env=settings).err


class Tap:
    """Passes connections on to an address, and keeps all that crosses."""

    def __init__(self, stack, address):
        self.seen = bytearray()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"

        def pump(source, sink):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    self.seen += data
                    sink.sendall(data)

        def serve():
            near = stack.enter_context(listener.accept()[0])
            far = stack.enter_context(
                socket.create_connection(("127.0.0.1", int(address.split(":")[1])))
            )
            threading.Thread(target=pump, args=(near, far), daemon=True).start()
            pump(far, near)

        threading.Thread(target=serve, daemon=True).start()


@pytest.mark.parametrize("encrypted", [False, True])
def test_only_tls_hides_the_tensors(fleet, stack, authority, monkeypatch, encrypted):
    settings = {
        "PLAIT_TOKEN": "the-token",
        **(authority("ca").settings("own") if encrypted else {}),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    fleet.start(0)
    tap = Tap(stack, fleet.addresses[0])
    with plait.connect({"worker": [tap.address]}):
        assert on(W0, np.frombuffer(b"the tensor", "uint8")).numpy().tobytes() == b"the tensor"
    assert (b"the tensor" in tap.seen) != encrypted


def test_workers_refuse_and_are_refused_by_name(fleet, authority, monkeypatch, capfd, tmp_path):
    ours, theirs = authority("ours").settings("worker"), authority("theirs").settings("stranger")
    fleet.start_all(env=ours | {"PLAIT_TRANSPORT": "tcp"})
    both = tmp_path / "both.pem"
    both.write_text(authority("ours").file.read_text() + authority("theirs").file.read_text())

    def connect(settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        return plait.connect(fleet.file, timeout=0.3)

    with pytest.raises(plait.MismatchError, match='"CN=worker", issued by "CN=ours", is refused'):
        connect(theirs)
    for settings in (theirs | {"PLAIT_TLS_CA": str(both)}, OFF):
        with pytest.raises(plait.PeerError, match=W0):
            connect(settings)
    assert 'dropped a client: the certificate "CN=stranger"' in capfd.readouterr().err
    os.environ.update(authority("ours").settings("client"))  # monkeypatch restores these.
    with plait.connect(fleet.file):
        assert (on(W0, np.arange(1_000_000)).to(W1) + 1).numpy()[-1] == 1_000_000
    assert run(PLAIT, "status", fleet.file).code == 0
