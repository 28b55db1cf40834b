import asyncio

from common.messages import Attempt, Choice, Continue
from common.sampling import Sampling
from external_node.recall import Recall
from external_node.seats import Seats, Turn
from external_node.writer import Writer


def writer(prompt, new_tokens=10):
    order = Continue(Attempt("m", 0, 0), tuple(prompt), len(prompt) + new_tokens, Sampling())
    return Writer(order, Choice(0), None, 10)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_answers_wait_for_room_in_the_order_of_their_priority():
    seats, order = Seats(3, kv_tokens=100, page_size=4), []

    async def sit(name, length, turn):
        async with seats.taken(writer([1] * length), turn):
            order.append(name)
            await asyncio.Future()

    wishes = [("first", 60, 0), ("large", 50, 0), ("small", 5, 0), ("gone", 80, -2), ("urgent", 30, -1)]
    tasks = {name: asyncio.create_task(sit(name, n, Turn(rank, i))) for i, (name, n, rank) in enumerate(wishes)}
    await settle()
    assert order == ["first"]
    for name in ("gone", "first"):
        tasks[name].cancel()
    await settle()
    assert order == ["first", "urgent", "large"]
    tasks["large"].cancel()
    await settle()
    assert order[3:] == ["small"]


async def test_a_follow_up_gets_its_conversations_seat_and_a_stranger_does_not():
    seats = Seats(3, None, page_size=4)

    async def seat_of(prompt):
        async with seats.taken(writer(prompt), Turn(0, 0)) as seat:
            return seat

    system, talk = [1] * 4, [2] * 40
    assert [await seat_of(each) for each in (system + talk, system + [3] * 40, system + talk + [4] * 90)] == [0, 1, 0]


def test_a_logs_end_is_forgotten_before_its_beginning():
    recall = Recall(4)
    recall.note("abc")
    assert recall.take_changes() == dict.fromkeys("abc", True)
    recall.note("axy")
    assert (set(recall), recall.take_changes()) == (set("abxy"), {"x": True, "y": True, "c": False})
