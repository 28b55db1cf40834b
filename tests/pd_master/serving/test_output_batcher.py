import asyncio
from types import SimpleNamespace

import pytest

from baton_common.protocol.messages import Attempt, SampledToken
from pd_master.errors import RequestError, unavailable
from pd_master.scheduling.actions import DeliverOutput
from pd_master.serving.token_stream import StreamWakeBatcher, TokenStream

GENERATION = SimpleNamespace(log=None)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("pd_master.serving.token_stream.monotonic", lambda: clock.now)
    return clock


def token(position):
    return DeliverOutput(GENERATION, SampledToken(Attempt("m", 0, 0), position, 0))


def positions(outputs):
    return [item.position for _, item, _, _ in outputs]


@pytest.mark.parametrize(("turns_apart", "seconds_apart", "together"), [(20, 0, 1), (2, 0, 9), (2, 0.04, 3)])
async def test_tokens_are_held_only_while_more_keep_coming_and_not_for_long(
    turns_apart, seconds_apart, together, clock
):
    batcher, stream = StreamWakeBatcher(), TokenStream([], resume=None)
    taking = asyncio.create_task(stream.take())
    await asyncio.sleep(0)
    for position in range(9):
        stream.put(token(position))
        batcher.schedule_wake(stream)
        clock.now += seconds_apart
        for _ in range(turns_apart):
            await asyncio.sleep(0)
    assert positions(await taking) == list(range(together))


async def test_an_error_comes_after_the_tokens_before_it():
    stream = TokenStream([], resume=None)
    for delivery in (token(0), token(1), DeliverOutput(GENERATION, unavailable("gone"))):
        stream.put(delivery)
    assert positions(await stream.take()) == [0, 1]
    with pytest.raises(RequestError, match="gone"):
        await stream.take()
