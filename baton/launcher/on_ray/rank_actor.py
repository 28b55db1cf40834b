"""The Ray actor of one rank. It runs the rank as an ordinary child process, which exits with the actor."""

import os
import socket
from dataclasses import replace

import ray

from baton import __version__
from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.on_ray.commands import RayHostInfo
from baton_common.errors import SetupError
from baton_common.net.listeners import listen
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings
from baton_common.system.host import usable_cores


class RankActor:
    """Secrets are passed in method calls, since Ray's head stores a constructor's arguments but not a call's."""

    def __init__(self) -> None:
        self._rendezvous: socket.socket | None = None
        self._process: ChildProcess | None = None

    def host_info(self) -> RayHostInfo:
        return RayHostInfo(__version__, socket.gethostname(), usable_cores(), [str(gpu) for gpu in ray.get_gpu_ids()])

    def open_rendezvous(self, address: Address, security: SecuritySettings) -> Address | SetupError:
        """Listens for the other ranks. An error is returned, since Ray would wrap a raised one in a traceback."""
        try:
            self._rendezvous = listen(address, "--tp-master-addr", security)
        except SetupError as error:
            return error
        return Address(address.host, self._rendezvous.getsockname()[1])

    def start(self, child: ChildSpec) -> int:
        if self._rendezvous is not None:
            descriptor = self._rendezvous.fileno()
            arguments = [*child.arguments, f"--rendezvous-fd={descriptor}"]
            child = replace(child, arguments=arguments, inherited=[descriptor])
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets this limit, but a host's nodes share all its cores
        self._process = ChildProcess(child)
        if self._rendezvous is not None:
            self._rendezvous.close()
        return self._process.pid

    def wait(self) -> tuple[int, str]:
        assert self._process is not None
        ended = self._process.wait()
        return ended.status, ended.reason

    def terminate(self) -> None:
        assert self._process is not None
        self._process.terminate()

    def kill(self) -> None:
        """Kills the rank outright, since a frozen process would not notice that its parent has gone."""
        if self._process is not None:
            self._process.kill()
