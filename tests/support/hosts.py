"""A deployment on several hosts, which are network namespaces."""

import os
import secrets

import pytest

from benchmarks.namespaces import NamespaceNetwork, why_unavailable
from tests.support.deployment import BATON, Deployment
from tests.support.relay import Relay


def network_or_skip():
    if reason := why_unavailable():
        pytest.skip(reason)
    return NamespaceNetwork()


class SpreadDeployment(Deployment):
    """Processes run on `head` unless they are given another `host`, and all have the cluster token.

    The test's client reaches `port` on the head through a relay, whatever happens to the links. Where there can be no
    namespaces, the test is skipped.
    """

    def __init__(self, model, folder):
        self.network = network_or_skip()
        super().__init__(model, folder)
        self.token = secrets.token_hex(16)
        self.head = self.network.add_host()
        self.inner_url = f"http://{self.head.address}:{self.port}"
        self.network.enter_context(Relay(self.port, port=self.port, host=self.head))

    def __exit__(self, *_):
        with self.network:
            super().__exit__()

    def run(self, *arguments, host=None, program=(BATON,), env=None, **options):
        program = *(host or self.head).prefix, *program
        env = {**(env or os.environ), **({"BATON_CLUSTER_TOKEN": self.token} if self.token else {})}
        return super().run(*arguments, program=program, env=env, **options)

    def serve(self, *flags, **options):
        return super().serve(f"--host={self.head.address}", *flags, **options)

    def master(self, *flags):
        return super().master(f"--host={self.head.address}", *flags)

    def node(self, role, *flags, host=None, **options):
        advertise = f"--advertise={(host or self.head).address}"
        return super().node(role, advertise, *flags, master=self.inner_url, host=host, **options)

    def command(self, name, *arguments, **options):
        return super().command(name, *arguments, BATON_CLUSTER_TOKEN=self.token, **options)
