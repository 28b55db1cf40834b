"""A node whose link to the master and whose KV port each go through a relay, and that can be started again."""

from contextlib import ExitStack, suppress
from functools import partial

import httpx

from tests.support.deployment import free_port
from tests.support.relay import Relay


class WiredNode(ExitStack):
    def __init__(self, cluster, role, *flags, **options):
        super().__init__()
        self._cluster, kv_port = cluster, free_port()
        self.link = self.enter_context(Relay(cluster.port))
        self.kv = self.enter_context(Relay(kv_port))
        addresses = f"--advertise=127.0.0.1:{self.kv.port}", f"--kv-listen=127.0.0.1:{kv_port}"
        self._launch = partial(cluster.node, role, *addresses, *flags, master=self.link.url, **options)
        self.start()

    def start(self):
        self.process = self._launch()

    @property
    def entry(self):
        """In `/cluster`, if it is there."""
        with suppress(httpx.TransportError):  # the master is restarting
            return next((node for node in self._cluster.nodes() if node["pid"] == self.process.pid), None)
        return None
