"""A disk that loses, refuses and damages entries, and the threads that use it, which now and then hang."""

from tests.simulation.clock import Pipe


class FlakyTier:
    """Nodes of one page size and one version of the weights share it, and it outlives them."""

    limit_bytes = 4000

    def __init__(self, world):
        self._world, self._entries = world, {}
        self._capacity = world.clock.random.choice([8, 1000])

    def __contains__(self, name):
        return name in self._entries

    def names(self):
        return list(self._entries)

    def touch(self, name):
        return name in self._entries

    def put(self, name, data):
        if not self._world.mishap():
            self._entries[name] = bytes(data)
        while len(self._entries) > self._capacity:
            del self._entries[self._world.clock.random.choice(self.names())]
        return name in self._entries

    def get(self, name, into):
        is_whole = name in self._entries and not self._world.mishap()
        into[:] = self._entries[name] if is_whole else b"\xff" * len(into)
        return is_whole


def worker_on(world, machine, name):
    clock, pipe = world.clock, Pipe(world.clock)

    def submit(job):
        if world.mishap():
            pipe.stall(clock.random.uniform(0, 2))
        pipe.send(lambda: machine.alive and job())

    return submit
