from dataclasses import replace

import pytest
import xxhash

from common.messages import Choice, Continue, KvStatus
from common.sampling import Sampling
from kv_transfer.protocol import Commit


@pytest.fixture
def chunks(source):
    return source.chunks(source.filled(20), 20)


def send(target, lease, request, chunks, claimed_chunks=None):
    for chunk in chunks:
        target.leases.write(lease, chunk, "tcp")
    checksum = xxhash.xxh3_128_hexdigest(b"".join(claimed_chunks or chunks))
    return target.leases.commit(Commit(lease, request.prefix, checksum))


def order_for(request, token_ids, **options):
    return Continue(request.prefix.attempt, tuple(token_ids), 99, Sampling(), **options)


def test_a_grant_includes_room_for_the_first_step(target, request_for):
    assert target.leases.reserve("x", request_for(3200)).outcome == "busy"
    assert target.leases.reserve("x", request_for(3199)).outcome == "granted"
    assert target.space.pages.free == 0


def test_another_model_or_a_second_lease_for_one_attempt_is_refused(target, request_for):
    request = request_for(20)
    other = replace(request.manifest, fingerprint=replace(request.manifest.fingerprint, weights="other"))
    assert target.leases.reserve("x", replace(request, manifest=other)).outcome == "refused"
    assert [target.leases.reserve(lease, request).outcome for lease in "xy"] == ["granted", "refused"]


@pytest.mark.parametrize("fault", ["prefix", "length", "checksum"])
def test_commit_checks_what_arrived(fault, target, request_for, chunks):
    target.leases.reserve("x", request := request_for(20))
    verdict = {
        "prefix": lambda: send(target, "x", request_for(20, log=1), chunks),
        "length": lambda: send(target, "x", request, chunks[:1]),
        "checksum": lambda: send(target, "x", request, [chunks[0], memoryview(bytes(len(chunks[1])))], chunks),
    }[fault]()
    assert verdict.outcome == "refused"
    assert fault in verdict.reason
    assert target.space.pages.held == 0
    assert "ready" not in [report.state for report in target.reports]


def test_a_late_chunk_never_reaches_pages_that_have_gone_to_someone_else(target, request_for, chunks):
    target.leases.reserve("x", aborted := request_for(20))
    pages = list(target.leases.by_attempt[aborted.prefix.attempt].table.pages)
    target.leases.release(aborted.prefix.attempt)
    target.leases.reserve("y", request := request_for(20, log=1))
    send(target, "y", request, chunks)

    assert send(target, "x", aborted, [memoryview(bytes(len(chunk))) for chunk in chunks]).outcome == "busy"
    lease = target.leases.claim(order_for(request, range(21)))
    assert lease.table.pages == pages
    assert target.chunks(lease.table, 20) == chunks


def test_only_an_uncommitted_lease_can_be_cancelled_or_revoked(target, request_for, chunks):
    target.leases.reserve("open", open_request := request_for(20))
    target.leases.reserve("done", done := request_for(20, log=1))
    send(target, "done", done, chunks)
    target.leases.cancel("done")
    assert [target.leases.revoke_youngest() for _ in range(2)] == [True, False]
    assert target.reports[-1] == KvStatus(open_request.prefix.attempt, "busy")
    assert list(target.leases.by_attempt) == [done.prefix.attempt]


@pytest.mark.parametrize(
    ("token_ids", "salt", "committed"),
    [(range(1, 22), "", True), (range(21), "other", True), (range(20), "", True), (range(21), "", False)],
)
def test_kv_serves_only_the_log_that_it_was_committed_for(token_ids, salt, committed, target, request_for, chunks):
    target.leases.reserve("x", request := request_for(20))
    if committed:
        assert send(target, "x", request, chunks).outcome == "committed"
    assert target.leases.claim(order_for(request, token_ids, cache_salt=salt)) is None
    assert target.space.pages.held == 0


@pytest.mark.parametrize(
    ("answers", "served"), [([(19, 5), (19, 6)], True), ([(19, 5), (19,)], False), ([(19, 5), (7, 5)], False)]
)
def test_kv_serves_several_choices_only_if_it_begins_each(answers, served, target, request_for, chunks):
    target.leases.reserve("x", request := request_for(20))
    send(target, "x", request, chunks)
    order = order_for(request, range(19), choices=tuple(Choice(*choice) for choice in enumerate(answers)))
    assert (target.leases.claim(order) is not None) == served


@pytest.mark.parametrize("length", [14, 20])
def test_a_branch_starts_with_the_pages_and_the_slot_and_then_goes_its_own_way(length, source):
    trunk = source.filled(length)
    state = source.chunks(trunk, length)
    branch = trunk.branch(length, length + 1)
    assert source.chunks(branch, length) == state
    assert (branch.pages[:2] == trunk.pages[:2], branch.pages[2] in trunk.pages) == (True, False)
    trunk.release()
    source.filled(30)
    assert source.chunks(branch, length) == state
