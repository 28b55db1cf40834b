from baton_common.protocol.messages import Attempt, PoolCommand, PoolingText, SchedulingParams
from baton_common.scheduling.slo import OVERDUE_TURN, SloLimits
from model_engine.pooling.queue import PoolingQueue


def add_request(queue, name, batches, tokens=100, priority=0, now=0.0):
    for number in range(batches):
        texts, params = (PoolingText((1,) * tokens),), SchedulingParams(priority=priority)
        queue.add(PoolCommand(Attempt(name, number, 0), texts, params, number * tokens), now)


def step(queue, max_tokens=100, max_texts=100, now=0.0):
    return "".join(command.attempt.master for command in queue.take(max_tokens, max_texts, now))


def test_a_step_is_filled_within_its_limits_and_takes_at_least_one_batch():
    queue = PoolingQueue()
    add_request(queue, "a", 7)
    queue.discard(Attempt("a", 3, 0))
    assert [step(queue, 350), step(queue, 1), step(queue, 999, 1), step(queue, 999)] == ["aaa", "a", "a", "a"]
    assert (len(queue), queue.tokens, step(queue)) == (0, 0, "")


def test_requests_take_turns_and_a_query_does_not_wait_for_them():
    queue = PoolingQueue()
    add_request(queue, "a", 50)
    assert step(queue, 1000) == "a" * 10
    add_request(queue, "b", 50)
    assert step(queue, 1000) == "ab" * 5
    add_request(queue, "q", 1, tokens=10)
    assert step(queue) == "q"


def test_priority_goes_first_until_another_batch_is_overdue():
    queue = PoolingQueue()
    add_request(queue, "l", 2, priority=1)
    add_request(queue, "u", 50)
    assert {step(queue) for _ in range(2 * OVERDUE_TURN)} == {"u"}
    assert [step(queue, now=SloLimits().overdue_s + 1) for _ in range(OVERDUE_TURN)].count("l") == 1
