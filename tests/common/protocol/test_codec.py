import pytest

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import (
    COMMAND,
    MAX_MESSAGE_BYTES,
    Address,
    Attempt,
    ChoiceTokens,
    GenerateCommand,
    Handoff,
)
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import HandoffMode

ATTEMPT = Attempt("master", 1, 2)


def test_a_command_arrives_exactly_as_it_was_sent():
    sampling = SamplingParams(
        0.1 + 0.2, 40, 1 - 2**-53, seed=2**64 - 1, repetition_penalty=5e-324, logit_bias=((3, -0.1),)
    )
    handoff = Handoff(Address("::1", 9), HandoffMode.PREFILL_FIRST, 0.5)
    command = GenerateCommand(
        ATTEMPT, (1, 2, 3), 10, sampling, (ChoiceTokens(1, (4,)), ChoiceTokens(5)), frozenset({7}), "sält\n", 2, handoff
    )
    assert COMMAND.decode(COMMAND.encode(command)) == command


def test_a_context_of_a_million_tokens_fits_one_message():
    assert (
        len(COMMAND.encode(GenerateCommand(ATTEMPT, (250_000,) * 2**20, 2**21, SamplingParams()))) < MAX_MESSAGE_BYTES
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("text", "must be bytes"),
        (b"\xff", "not a Baton message"),
        (b"[]", "not a Baton message"),
        (b"[" * 100_000, "not a Baton message"),
        (b'{"protocol": 0, "message": {}}', "protocol differs"),
        (b'{"protocol": 13, "message": {"kind": "abort", "attempt": 3}}', "attempt"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_anything_else_is_a_protocol_error(data, reason):
    with pytest.raises(ProtocolError, match=reason):
        COMMAND.decode(data)


def test_the_prefix_hash_covers_the_ids_their_order_and_the_salt():
    prefixes = [([1, 2], ""), ([2, 1], ""), ([1, 2, 0], ""), ([1, 2], "tenant"), ([2], "\x01\0\0\0")]
    assert len({prefix_hash(*prefix) for prefix in prefixes}) == len(prefixes)
