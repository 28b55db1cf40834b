from dataclasses import replace

import pytest
import xxhash

from baton_common.protocol.messages import KvTransferStatus
from kv_transfer.protocol import CommitKvMessage
from tests.support.transfers import FORM


@pytest.fixture
def chunks(source):
    return source.chunks(source.filled(20), 20)


def send(target, lease, request, chunks, claimed_chunks=None):
    for chunk in chunks:
        if progress := target.leases.rank_receiver.write(lease, 0, chunk, "tcp"):
            target.leases.record_progress(progress)
    checksum = xxhash.xxh3_128_hexdigest(b"".join(claimed_chunks or chunks))
    return target.leases.commit(CommitKvMessage(lease, request.plan, (checksum,)))


def test_a_grant_includes_room_for_the_first_step(target, request_for):
    assert target.leases.reserve("x", request_for(3200)).outcome == "busy"
    assert target.leases.reserve("x", request_for(3199)).outcome == "granted"
    assert target.blocks.pages.free == 0


def test_another_model_or_a_second_lease_for_one_attempt_is_refused(target, request_for):
    request = request_for(20)
    other = replace(request.manifest, fingerprint=replace(request.manifest.fingerprint, weights="other"))
    assert target.leases.reserve("x", replace(request, manifest=other)).outcome == "refused"
    assert [target.leases.reserve(lease, request).outcome for lease in "xy"] == ["granted", "refused"]


@pytest.mark.parametrize("fault", ["prefix", "length", "checksum"])
def test_commit_checks_what_arrived(fault, target, request_for, chunks):
    target.leases.reserve("x", request := request_for(20))
    reply = {
        "prefix": lambda: send(target, "x", request_for(20, log=1), chunks),
        "length": lambda: send(target, "x", request, chunks[:1]),
        "checksum": lambda: send(target, "x", request, [chunks[0], memoryview(bytes(len(chunks[1])))], chunks),
    }[fault]()
    assert reply.outcome == "refused"
    assert fault in reply.reason
    assert target.blocks.pages.held == 0
    assert "ready" not in [report.state for report in target.reports]


def test_a_chunk_that_changes_as_it_is_copied_is_refused(target, request_for, chunks, monkeypatch):
    write = target.pool.write_positions

    def write_changed(state, table, positions, chunk):
        chunk[0] ^= 1
        write(state, table, positions, chunk)

    monkeypatch.setattr(target.pool, "write_positions", write_changed)
    target.leases.reserve("x", request := request_for(20))
    reply = send(target, "x", request, [memoryview(bytearray(chunk)) for chunk in chunks], chunks)
    assert reply.outcome == "refused"
    assert "checksum" in reply.reason


def test_a_late_chunk_never_reaches_pages_that_have_gone_to_someone_else(target, request_for, chunks):
    target.leases.reserve("x", aborted := request_for(20))
    pages = list(target.leases.by_attempt[aborted.plan.attempt].tables[0].pages)
    target.leases.release(aborted.plan.attempt)
    target.leases.reserve("y", request := request_for(20, log=1))
    send(target, "y", request, chunks)

    assert send(target, "x", aborted, [memoryview(bytes(len(chunk))) for chunk in chunks]).outcome == "busy"
    lease = target.leases.claim(request.plan.attempt)
    assert lease.tables[0].pages == pages
    assert target.chunks(lease.tables[0], 20) == chunks


def test_only_an_uncommitted_lease_can_be_cancelled_or_revoked(target, request_for, chunks):
    target.leases.reserve("open", open_request := request_for(20))
    target.leases.reserve("done", done := request_for(20, log=1))
    send(target, "done", done, chunks)
    target.leases.cancel("done")
    assert [target.leases.revoke_youngest() for _ in range(2)] == [True, False]
    assert target.reports[-1] == KvTransferStatus(open_request.plan.attempt, "busy")
    assert list(target.leases.by_attempt) == [done.plan.attempt]


def test_an_uncommitted_lease_cannot_be_claimed(target, request_for):
    target.leases.reserve("x", request := request_for(20))
    assert target.leases.claim(request.plan.attempt) is None
    assert target.blocks.pages.held == 0


def test_choices_that_have_forked_send_and_hold_their_common_prefix_once(source, target, request_for):
    trunk, lengths = source.filled(40), (40, 45, 38)
    tables = [trunk, *(trunk.fork(37, length) for length in lengths[1:])]
    source.pool.write_slot(FORM.recurrent, tables[1], memoryview(bytes(60)))
    outgoing = source.outgoing(request := request_for(*lengths, common_tokens=37), tables)
    outgoing.offer(45)
    expected = [source.chunks(table, length) for table, length in zip(tables, lengths, strict=True)]
    source.pool.write_slot(FORM.recurrent, trunk, memoryview(bytes(60)))  # the stream runs on

    grant = target.leases.reserve("x", request)
    assert (grant.shared_tokens, target.blocks.pages.held) == (32, 2 + 3)
    assert send(target, "x", request, list(outgoing.chunks(grant, grant.channels[0]))).outcome == "committed"
    lease = target.leases.claim(request.plan.attempt)
    assert [target.chunks(table, length) for table, length in zip(lease.tables, lengths, strict=True)] == expected
    assert lease.received_bytes == (40 + 13 + 6) * FORM.position_bytes + 3 * 60


@pytest.mark.parametrize(("length", "salt", "sent"), [(32, "a", 0), (45, "a", 13), (20, "a", 4), (45, "b", 45)])
def test_only_what_the_receiver_lacks_is_sent(length, salt, sent, source, target, request_for):
    table = source.filled(45)
    target.leases.reserve("first", first := request_for(40, salt="a"))
    send(target, "first", first, source.chunks(table, 40))
    target.leases.release(first.plan.attempt)

    outgoing = source.outgoing(request := request_for(length, log=1, salt=salt), [table])
    grant = target.leases.reserve("second", request)
    chunks = outgoing.chunks(grant, grant.channels[0])
    assert next(chunks) is None, "even with nothing to send, the commit waits for the sender's own work"
    outgoing.offer(length)
    assert send(target, "second", request, list(chunks)).outcome == "committed"
    lease = target.leases.claim(request.plan.attempt)
    assert target.chunks(lease.tables[0], length) == source.chunks(table, length)
    assert lease.received_bytes == sent * FORM.position_bytes + 60


def test_kv_that_fails_its_commit_or_its_own_hash_never_enters_the_cache(target, request_for, chunks):
    target.leases.reserve("x", request := request_for(20))
    send(target, "x", request, [memoryview(bytes(len(chunk))) for chunk in chunks], chunks)
    assert target.leases.reserve("y", replace(request, token_ids=(1,) * 20)).outcome == "refused"
    assert target.blocks.pages.free == target.pages


def test_choices_get_room_all_together_or_not_at_all(target, request_for):
    assert target.leases.reserve("x", request_for(*[10] * 5)).outcome == "busy"  # it has four slots
    assert target.blocks.pages.held == 0


@pytest.mark.parametrize("length", [14, 20])
def test_a_branch_starts_with_the_pages_and_the_slot_and_then_goes_its_own_way(length, source):
    trunk = source.filled(length)
    state = source.chunks(trunk, length)
    branch = trunk.fork(length, length + 1)
    assert source.chunks(branch, length) == state
    assert (branch.pages[:2] == trunk.pages[:2], branch.pages[2] in trunk.pages) == (True, False)
    trunk.release()
    source.filled(30)
    assert source.chunks(branch, length) == state
