"""One rank's forward pass over its layers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from baton_common.protocol.messages import RankTimeTotals
from model_engine.backends.batch import Batch
from model_engine.backends.interface import Backend, Tensor
from model_engine.cache.kv_pool import KvStorage
from model_engine.models.interface import EmbeddingAndHead, Model
from model_engine.parallel.communicator import Communicator, Stopwatch


class PipelineStage:
    def __init__(
        self, model: Model, backend: Backend, pool: KvStorage, comm: Communicator, hidden: int, vocab_size: int
    ) -> None:
        self.backend = backend
        self.pool = pool
        self.comm = comm
        self.busy = Stopwatch()
        self.body = backend.layer_stack(model.layers)
        self.head = backend.layer_stack([lambda x, _: self._ends.logits(x)])
        self._last_norm = backend.layer_stack([lambda x, _: self._ends.last_norm(x)])
        self._model = model
        self._layout = comm.layout
        self._hidden = hidden
        self._vocabularies = [len(part) for part in comm.layout.all_features(vocab_size)]
        self._own_inputs = deque[Tensor]()

    @property
    def time(self) -> RankTimeTotals:
        communication_s = self.comm.communication.total_s
        return RankTimeTotals(max(0.0, self.busy.total_s - communication_s), communication_s)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Call the methods below inside this, which holds the device and counts the time."""
        with self.backend.device_lock, self.busy:
            yield

    def embed(self, batch: Batch) -> Tensor:
        return self._ends.embed(batch)

    def feed(self, x: Tensor) -> None:
        """Sends the leader's embeddings to every rank of the first stage."""
        for rank in range(self._layout.tp):
            if rank == self._layout.rank:
                self._own_inputs.append(x)
            else:
                self.comm.send(self.backend.to_numpy(x), rank)

    def compute(self, batch: Batch, on_progress: Callable[[], None]) -> None:
        layout = self._layout
        source = layout.rank - layout.tp if layout.stage else layout.leader
        if source == layout.rank:
            x = self._own_inputs.popleft()
        else:
            x = self.backend.from_numpy(self.comm.receive((len(batch.positions), self._hidden), source))
        self._model.listen(on_progress)
        self._batch, self._x = batch, self.body(x, batch, on_progress)
        self.comm.check_kernel_sums()
        if not layout.is_last:
            self.comm.send(self.backend.to_numpy(self._x), layout.rank + layout.tp)

    def logits(self, rows: Sequence[int], on_progress: Callable[[], None]) -> Tensor:
        """Computes the logits of those rows of the latest batch. Only the leader gets the whole vocabulary."""
        logits = self.head(self.backend.take(self._x, rows), self._batch, on_progress)
        return self.comm.gather(logits, self._vocabularies)

    def hidden_states(self, rows: Sequence[int]) -> Tensor:
        return self._last_norm(self.backend.take(self._x, rows), self._batch, lambda: None)

    @property
    def _ends(self) -> EmbeddingAndHead:
        assert self._model.ends is not None, "only the last stage has the embedding and the head"
        return self._model.ends
