"""The sender's and the receiver's threads and sockets, as one coroutine on the clock."""

import xxhash

from kv_transfer.protocol import CommitKvMessage


class Transfer:
    """Has the methods of `KvSender`."""

    def __init__(self, world, source, request, outgoing, destination, notify):
        self._world, self._clock, self._source = world, world.clock, source
        self._request, self._outgoing, self._timeout_s, self._notify = request, outgoing, destination.timeout_s, notify
        self._target = world.machines[destination.address.port]
        self._leases = self._target.node.leases
        self._lease_id = str(self._clock.random.random())
        self._steps = self._transfer()
        self._turns = 0  # so that a call's answer and its timeout cannot both count
        self._awaits_offer = False

    def start(self):
        self._world.transfers.append(self)
        self._resume(self._turns)

    def offer(self, computed):
        self._outgoing.offer(computed)
        self._nudge()

    def release(self):
        self._outgoing.release()
        self._nudge()

    def hang_up(self):
        """The receiver sees the connection end, at some point after all that was sent on it."""
        self._turns += 1
        self._clock.after(0.2 + self._clock.latency(), self._target.post, lambda: self._leases.cancel(self._lease_id))

    def source_died(self):
        if not self._source.alive:
            self.hang_up()
        return not self._source.alive

    def _nudge(self):
        if self._awaits_offer:
            self._awaits_offer = False
            self._clock.after(0, self._resume, self._turns)

    def _resume(self, turn, value=None, error=None):
        if turn != self._turns or not self._source.alive:
            return
        if self._clock.now < self._source.frozen_until:
            self._clock.at(self._source.frozen_until, self._resume, turn, value, error)
            return
        self._turns += 1
        try:
            self._steps.throw(error) if error else self._steps.send(value)
            return
        except StopIteration as end:
            outcome = end.value
        except OSError:
            outcome = "broken"
        self.hang_up()
        if outcome is not None:
            self._notify("broken" if outcome == "refused" else outcome)

    def _transfer(self):
        request = self._request
        grant = yield self._call(self._leases.reserve, self._lease_id, request)
        if grant.outcome != "granted":
            return grant.outcome
        self._notify("granted")
        self._world.tally["tokens not sent"] += grant.cached_tokens
        checksums = [xxhash.xxh3_128() for _ in grant.channels]
        for number, channel in self._clock.random.sample(list(enumerate(grant.channels)), len(checksums)):
            for chunk in self._outgoing.chunks(grant, channel):
                if self._outgoing.released:
                    return None
                if chunk is None:
                    self._awaits_offer = True
                    yield
                    continue
                checksums[number].update(chunk)
                arriving = memoryview(bytes(len(chunk))) if self._world.mishap() else chunk
                yield self._call(self._write, grant.lease, number, arriving)
        commit = CommitKvMessage(grant.lease, request.plan, tuple(each.hexdigest() for each in checksums))
        reply = yield self._call(self._leases.commit, commit)
        return reply.outcome

    def _write(self, lease_id, channel, chunk):
        if progress := self._leases.rank_receiver.write(lease_id, channel, chunk, "tcp"):
            self._leases.record_progress(progress)

    def _call(self, procedure, *arguments):
        """A connection that breaks may have delivered the call or not."""
        clock, turn = self._clock, self._turns
        if self._world.is_silent(self._source, self._target):
            clock.after(self._timeout_s, self._resume, turn, None, OSError())
            return
        breaks = self._world.mishap() or not self._target.alive

        def run():
            answer = procedure(*arguments)
            if not breaks:
                clock.after(clock.latency(), self._resume, turn, answer)

        if not breaks or clock.chance(0.5):
            clock.after(clock.latency(), self._target.post, run)
        noticed_s = clock.latency() if breaks and clock.chance(0.7) else self._timeout_s
        clock.after(noticed_s, self._resume, turn, None, OSError())
