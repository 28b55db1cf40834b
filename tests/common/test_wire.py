import pytest

from common.messages import MAX_MESSAGE_BYTES, ORDER, Address, Attempt, Choice, Continue, Handoff
from common.prefix_hash import prefix_hash
from common.sampling import Sampling
from common.settings import HandoffMode
from common.wire import ProtocolError

ATTEMPT = Attempt("master", 1, 2)


def test_an_order_arrives_exactly_as_it_was_sent():
    sampling = Sampling(0.1 + 0.2, 40, 1 - 2**-53, seed=2**64 - 1, repetition_penalty=5e-324, logit_bias=((3, -0.1),))
    handoff = Handoff(Address("::1", 9), HandoffMode.PREFILL_FIRST, 0.5)
    order = Continue(
        ATTEMPT, (1, 2, 3), 10, sampling, (Choice(1, (4,)), Choice(5)), frozenset({7}), "sält\n", 2, handoff
    )
    assert ORDER.decode(ORDER.encode(order)) == order


def test_a_context_of_a_million_tokens_fits_one_message():
    assert len(ORDER.encode(Continue(ATTEMPT, (250_000,) * 2**20, 2**21, Sampling()))) < MAX_MESSAGE_BYTES


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("text", "must be bytes"),
        (b"\xff", "not a Baton message"),
        (b"[]", "not a Baton message"),
        (b"[" * 100_000, "not a Baton message"),
        (b'{"protocol": 0, "message": {}}', "protocol differs"),
        (b'{"protocol": 6, "message": {"kind": "abort", "attempt": 3}}', "attempt"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_anything_else_is_a_protocol_error(data, reason):
    with pytest.raises(ProtocolError, match=reason):
        ORDER.decode(data)


def test_the_prefix_hash_covers_the_ids_their_order_and_the_salt():
    prefixes = [([1, 2], ""), ([2, 1], ""), ([1, 2, 0], ""), ([1, 2], "tenant"), ([2], "\x01\0\0\0")]
    assert len({prefix_hash(*prefix) for prefix in prefixes}) == len(prefixes)
