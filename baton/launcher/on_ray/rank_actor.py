"""The actor of one rank. The rank itself is a child process, the same as anywhere else, and ends with the actor."""

import os
import socket
from dataclasses import replace

import ray

from baton import __version__
from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.on_ray.commands import HostInfo
from baton_common.errors import SetupError
from baton_common.net.listeners import listen
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings
from baton_common.system.host import usable_cores


class RankActor:
    """Ray's head stores a constructor's arguments, but not those of a call. So the secrets come with the calls."""

    def __init__(self) -> None:
        self._rendezvous: socket.socket | None = None
        self._run: ChildProcess | None = None

    def survey(self) -> HostInfo:
        return HostInfo(__version__, socket.gethostname(), usable_cores(), [str(gpu) for gpu in ray.get_gpu_ids()])

    def open_rendezvous(self, address: Address, security: SecuritySettings) -> Address | SetupError:
        """The error is returned, since Ray would wrap one that is raised in a traceback."""
        try:
            self._rendezvous = listen(address, "--tp-master-addr", security)
        except SetupError as error:
            return error
        return Address(address.host, self._rendezvous.getsockname()[1])

    def start(self, child: ChildSpec) -> int:
        if self._rendezvous is not None:
            descriptor = self._rendezvous.fileno()
            child = replace(
                child, arguments=[*child.arguments, f"--rendezvous-fd={descriptor}"], inherited=[descriptor]
            )
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's limit, though the nodes of a host share its cores
        self._run = ChildProcess(child)
        if self._rendezvous is not None:
            self._rendezvous.close()
        return self._run.pid

    def wait(self) -> tuple[int, str]:
        assert self._run is not None
        ended = self._run.wait()
        return ended.status, ended.reason

    def terminate(self) -> None:
        assert self._run is not None
        self._run.terminate()

    def kill(self) -> None:
        """A frozen process would not notice that its lifeline has closed."""
        if self._run is not None:
            self._run.kill()
