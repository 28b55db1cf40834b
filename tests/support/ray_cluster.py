"""A real Ray cluster, with each raylet on a host of its own. Those have no route out, which Ray would use."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.deployment import PATIENCE_S, Process, eventually, has_ended
from tests.support.hosts import SpreadDeployment
from tests.support.launched import LaunchedNodes

_RAY = str(Path(sys.executable).with_name("ray"))
_START = "start", "--block", "--disable-usage-stats", "--num-gpus=0", "--object-store-memory=80000000"
_FREE_CPUS = "import ray; ray.init('auto'); print(ray.available_resources().get('CPU', 0))"


class RayDeployment(SpreadDeployment):
    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.launched = LaunchedNodes(folder)
        self.ray_address = f"{self.head.address}:6379"
        self._ray_folder = tempfile.TemporaryDirectory(prefix="ray")  # short, since it holds sockets
        variables = {"RAY_TMPDIR": self._ray_folder.name, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": ""}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = self.launched.environment | variables
        self._raylets = {}

    def __exit__(self, *_):
        with self._ray_folder:
            try:
                for process in self.processes:
                    process.kill()
                for host in list(self._raylets):
                    self.remove_raylet(host)
            finally:
                super().__exit__()

    def add_raylet(self, cpus):
        """Adds a host with a raylet. The first one is Ray's head, on the master's host."""
        if self._raylets:
            host, flags = self.network.add_host(), [f"--address={self.ray_address}"]
        else:
            host, flags = self.head, ["--head", "--include-dashboard=false"]
        arguments = *_START, f"--node-ip-address={host.address}", f"--num-cpus={cpus}", *flags
        environment = self.environment | {"PYTHONUNBUFFERED": "1"}
        process = Process(arguments, self.folder / f"ray-{host.address}.log", (*host.prefix, _RAY), env=environment)
        self._raylets[host] = process
        eventually(lambda: "block forever" in process.log or process.poll() is not None)
        assert process.poll() is None, process.log
        return host

    def remove_raylet(self, host):
        """Kills a host's processes as if it had lost power."""
        process = self._raylets.pop(host)
        tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
        for each in tree:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        eventually(lambda: all(map(has_ended, tree)))

    def run(self, *arguments, env=None, **options):
        return super().run(*arguments, env=self.environment | (env or {}), **options)

    def serve(self, *flags, **options):
        return super().serve(f"--ray-address={self.ray_address}", *flags, **options)

    def refusal(self, *flags, **options):
        """The last line that a `baton serve` prints when it cannot start."""
        process = self.run("serve", self.model, f"--port={self.port}", *flags, **options)
        assert process.wait(PATIENCE_S) == 1, process.log
        return process.log.splitlines()[-1]

    def ranks(self):
        """The ranks of each node, by node id."""
        return {node["id"]: node["ranks"] for node in self.http.get("/model").json()["nodes"]}

    def rank_hosts(self):
        """The address of each rank's host, by node id. Addresses are used since the hosts share a name."""
        return {name: [rank["kv_address"].partition(":")[0] for rank in ranks] for name, ranks in self.ranks().items()}

    def free_cpus(self):
        command = [*self.head.prefix, sys.executable, "-c", _FREE_CPUS]
        return float(subprocess.check_output(command, env=self.environment, timeout=PATIENCE_S))
