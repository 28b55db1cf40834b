"""The token logs that no node has begun on.

Most are in the queue, or in a node's. One for which no node is left is stranded: it stands aside, so that it
holds up nobody, until a node joins. One that rests stands aside for a whole tick of the clock.
"""

from collections import OrderedDict

from pd_master.generation import Generation


class Backlog:
    def __init__(self) -> None:
        self._unstarted: set[Generation] = set()
        self._queue: OrderedDict[Generation, None] = OrderedDict()
        self._stranded: dict[Generation, None] = {}
        self._resting: dict[Generation, bool] = {}  # whether it has seen a tick

    def __len__(self) -> int:
        return len(self._unstarted)

    def __contains__(self, generation: Generation) -> bool:
        return generation in self._unstarted

    @property
    def head(self) -> Generation | None:
        return next(iter(self._queue), None)

    def add(self, generation: Generation, *, first: bool = False) -> None:
        self._unstarted.add(generation)
        self._queue[generation] = None
        self._queue.move_to_end(generation, last=not first)

    def pass_on(self, generation: Generation) -> None:
        """To a node's queue."""
        del self._queue[generation]

    def discard(self, generation: Generation) -> None:
        self._unstarted.discard(generation)
        self._queue.pop(generation, None)
        self._stranded.pop(generation, None)
        self._resting.pop(generation, None)

    def rest(self, generation: Generation) -> None:
        del self._queue[generation]
        self._resting[generation] = False

    def wake_rested(self) -> None:
        for generation in [generation for generation, rested in self._resting.items() if rested]:
            del self._resting[generation]
            self.add(generation, first=True)
        self._resting = dict.fromkeys(self._resting, True)

    def strand(self, generation: Generation) -> None:
        self._stranded[generation] = self._queue.pop(generation)

    def recall_stranded(self) -> None:
        while self._stranded:
            self.add(self._stranded.popitem()[0], first=True)

    def stranded_for(self, timeout_s: float, now: float) -> list[Generation]:
        """The wait counts from the first time that this is asked."""
        overdue = []
        for generation in self._stranded:
            if generation.stranded_at is None:
                generation.stranded_at = now
            if now - generation.stranded_at >= timeout_s:
                overdue.append(generation)
        return overdue
