"""Hosts on one Linux machine: network namespaces, each joined by veth to a bridge.

The bridge has a namespace of its own, so the machine's network gains nothing and no host has a route out. No
namespace has a name. Each is held by a `cat` that reads from this process, and so goes when this process and the
commands that it started there have ended.
"""

import ctypes
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_PROGRAMS = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def why_unavailable() -> str | None:
    """Why this process cannot make hosts, or None if it can."""
    for name, package in _PROGRAMS.items():
        if shutil.which(name, path=_SEARCH_PATH) is None:
            return f"network namespaces need `{name}`, from Linux's {package}"
    try:
        with NamespaceNetwork() as network:
            network.add_host().shape(mbit_per_s=1)
    except OSError as error:
        return f"there is no right to create network namespaces, or the kernel lacks veth, bridge or tbf ({error})"
    return None


class _NetworkNamespace:
    def __init__(self, owner: ExitStack) -> None:
        command, pipe = ["unshare", "--net", "sh", "-c", "echo inside; exec cat"], subprocess.PIPE
        holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)
        owner.enter_context(holder)
        owner.callback(holder.kill)  # a forked child may hold the pipe open
        assert holder.stdout is not None
        # Until it prints its line, the process may still be in the machine's own namespace.
        if (said := holder.stdout.readline().strip()) != "inside":
            raise OSError(said)
        self.pid = holder.pid
        self.file = Path(f"/proc/{self.pid}/ns/net")
        self.prefix = "nsenter", f"--net={self.file}"

    def run(self, line: str) -> None:
        done = subprocess.run([*self.prefix, *line.split()], env={"PATH": _SEARCH_PATH}, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{line}: {done.stderr.strip()}")


class NamespaceHost:
    """One namespace with a link to the bridge. A command that begins with `prefix` runs on it, under the same pid."""

    def __init__(self, namespace: _NetworkNamespace, switch: _NetworkNamespace, number: int) -> None:
        self._namespace, self._switch, self._port = namespace, switch, f"port{number}"
        self.address = f"10.0.0.{number}"
        self.prefix = namespace.prefix
        switch.run(f"ip link add name {self._port} type veth peer name eth0 netns {namespace.pid}")
        switch.run(f"ip link set dev {self._port} master bridge0 up")
        namespace.run(f"ip address add {self.address}/24 dev eth0")
        namespace.run("ip link set dev eth0 up")
        namespace.run("ip link set dev lo up")

    def link_down(self) -> None:
        """Takes the link down at the bridge, like a pulled cable: packets vanish, and no connection is reset."""
        self._switch.run(f"ip link set dev {self._port} down")

    def link_up(self) -> None:
        self._switch.run(f"ip link set dev {self._port} up")

    def shape(self, mbit_per_s: float | None) -> None:
        """Limits the link's bandwidth in both directions. None lifts the limit."""
        queue = "pfifo" if mbit_per_s is None else f"tbf rate {mbit_per_s}mbit burst 32kb latency 100ms"
        self._namespace.run(f"tc qdisc replace dev eth0 root {queue}")
        self._switch.run(f"tc qdisc replace dev {self._port} root {queue}")

    @property
    def received_bytes(self) -> int:
        """The bytes that the host has received over its link, including headers."""
        return int(Path(f"/proc/{self._namespace.pid}/net/dev").read_text().partition("eth0:")[2].split()[0])

    def socket(self, *kind: int) -> socket.socket:
        """A socket in the host's namespace, which any thread may use. Without a family and a type, it is for TCP."""

        def create() -> socket.socket:
            with self._namespace.file.open("rb") as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return socket.socket(*kind)

        with ThreadPoolExecutor(1) as thread:  # setns moves only the calling thread, so a throwaway one calls it
            return thread.submit(create).result()


class NamespaceNetwork(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._hosts = 0
        with ExitStack() as undo:
            self._switch = _NetworkNamespace(undo)
            self._switch.run("ip link add name bridge0 up type bridge")
            self.push(undo.pop_all())

    def add_host(self) -> NamespaceHost:
        self._hosts += 1
        return NamespaceHost(_NetworkNamespace(self), self._switch, self._hosts)
