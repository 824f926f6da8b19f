"""Hosts on one machine, made of network namespaces, for benchmarks and tests.

They have no route to anywhere but each other. Host N is 192.0.2.(N+1) on eth0.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


class UnavailableError(Exception):
    """This machine does not let namespaces be made."""


def _ip(command: str) -> str:
    result = subprocess.run(["ip", *command.split()], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise UnavailableError(f"ip {command}: {result.stderr.strip()}")
    return result.stdout


class Hosts:
    def __init__(self, names: list[str], folder: Path) -> None:
        self.names = names
        self.addresses = [f"192.0.2.{n + 1}" for n in range(len(names))]
        self._folder = folder

    def ip(self, host: int, command: str) -> str:
        return _ip(f"-n {self.names[host]} {command}")

    def enter(self, host: int, name: str = "", table: str | None = None) -> list[str]:
        """What goes before a command. `name` is its host name, and `table` its /etc/hosts."""
        setup = f"hostname {name or f'host{host}'}"
        if table is not None:
            with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
                file.write(f"127.0.0.1 localhost\n{table}\n")
            setup += f" && mount --bind {file.name} /etc/hosts"
        shell = ["unshare", "--uts", "sh", "-c", f'{setup} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", self.names[host], *shell]

    def remote_shell(self) -> str:
        """A program that does for mpirun what ssh does."""
        cases = [
            f'{address}) exec {shlex.join(self.enter(n))} sh -c "$*";;'
            for n, address in enumerate(self.addresses)
        ]
        script = self._folder / "shell"
        skip_flags = 'while [ "${1#-}" != "$1" ]; do shift; done'
        script.write_text(
            f"#!/bin/sh\n{skip_flags}\nhost=$1; shift\ncase $host in {' '.join(cases)} esac\n"
        )
        script.chmod(0o755)
        return str(script)

    def limit(self, rate: str) -> None:
        """Each host may then send only so fast, as in "1gbit"."""
        shape = f"tbf rate {rate} burst 128kb latency 20ms"
        for name in self.names:
            _ip(f"netns exec {name} tc qdisc add dev eth0 root {shape}")


@contextmanager
def hosts(count: int = 2) -> Iterator[Hosts]:
    """Two are joined by a veth pair, and more by a bridge in a namespace of its own."""
    if not shutil.which("ip"):
        raise UnavailableError("iproute2 is not installed")
    with ExitStack() as stack:

        def add(suffix: object) -> str:
            _ip(f"netns add {(name := f'plait-test-{os.getpid()}-{suffix}')}")
            stack.callback(_ip, f"netns delete {name}")
            return name

        made = Hosts(
            [add(n) for n in range(count)], Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        if count == 2:
            made.ip(0, f"link add eth0 type veth peer eth0 netns {made.names[1]}")
        else:
            _ip(f"-n {(switch := add('switch'))} link add bridge0 up type bridge")
            for n, name in enumerate(made.names):
                peer = f"peer eth0 netns {name}"
                _ip(f"-n {switch} link add port{n} up master bridge0 type veth {peer}")
        for n, address in enumerate(made.addresses):
            made.ip(n, f"addr add {address}/24 dev eth0")
            made.ip(n, "link set eth0 up")
            made.ip(n, "link set lo up")
        yield made
