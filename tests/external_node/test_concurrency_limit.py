import asyncio

from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from external_node.choice_generator import ExternalChoiceRunner
from external_node.concurrency_limit import ConcurrencyQueueKey, ExternalConcurrencyLimit
from external_node.prefix_tracker import ExternalPrefixTracker


def choice(prompt, new_tokens=10):
    command = GenerateCommand(Attempt("m", 0, 0), tuple(prompt), len(prompt) + new_tokens, SamplingParams())
    return ExternalChoiceRunner(command, ChoiceTokens(0), None, 10)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_choices_wait_for_room_in_the_order_of_their_priority():
    slots, order = ExternalConcurrencyLimit(3, kv_tokens=100, page_size=4), []

    async def hold_slot(name, length, position):
        async with slots.acquire(choice([1] * length), position):
            order.append(name)
            await asyncio.Future()

    requests = [("first", 60, 0), ("large", 50, 0), ("small", 5, 0), ("gone", 80, -2), ("urgent", 30, -1)]
    tasks = {
        name: asyncio.create_task(hold_slot(name, n, ConcurrencyQueueKey(rank, i)))
        for i, (name, n, rank) in enumerate(requests)
    }
    await settle()
    assert order == ["first"]
    for name in ("gone", "first"):
        tasks[name].cancel()
    await settle()
    assert order == ["first", "urgent", "large"]
    tasks["large"].cancel()
    await settle()
    assert order[3:] == ["small"]


async def test_a_follow_up_gets_its_conversations_slot_and_a_stranger_does_not():
    slots = ExternalConcurrencyLimit(3, None, page_size=4)

    async def slot_of(prompt):
        async with slots.acquire(choice(prompt), ConcurrencyQueueKey(0, 0)) as slot:
            return slot

    system, talk = [1] * 4, [2] * 40
    assert [await slot_of(each) for each in (system + talk, system + [3] * 40, system + talk + [4] * 90)] == [0, 1, 0]


def test_a_token_logs_end_is_evicted_before_its_beginning():
    tracker = ExternalPrefixTracker(4)
    tracker.record("abc")
    assert tracker.take_changes() == dict.fromkeys("abc", True)
    tracker.record("axy")
    assert (set(tracker), tracker.take_changes()) == (set("abxy"), {"x": True, "y": True, "c": False})
