from hypothesis import given, settings
from hypothesis import strategies as st

from baton_common.protocol.messages import Attempt, AttemptFailed, SampledToken, SchedulingParams
from model_engine.cache.block_manager import BlockManager
from model_engine.scheduling.scheduler import Scheduler
from tests.support.toy_model import ToyModel, next_token, sequence

STOP = 0


@settings(max_examples=400)
@given(
    page_size=st.integers(1, 8),
    spare_pages=st.integers(0, 12),
    slots=st.integers(1, 6),
    chunk_tokens=st.integers(1, 20),
    recurrent=st.booleans(),
    shared_tokens=st.integers(0, 25),
    requests=st.lists(
        st.tuples(
            st.integers(1, 25),
            st.integers(1, 25),
            st.lists(st.lists(st.integers(1, 2), max_size=4), min_size=1, max_size=5),
            st.integers(0, 30),
            st.none() | st.integers(0, 40),
        ),
        min_size=1,
        max_size=10,
    ),
)
def test_every_log_gets_its_own_tokens_once_and_nothing_leaks(
    page_size, spare_pages, slots, chunk_tokens, recurrent, shared_tokens, requests
):
    longest = max(prompt + new for prompt, new, *_ in requests)
    blocks = BlockManager(-(-longest // page_size) + spare_pages, page_size, slots, recurrent=recurrent)
    model = ToyModel(scheduler := Scheduler(blocks, chunk_tokens))
    logs, aborted = {}, set()

    for now in range(100_000):
        for number, (prompt_tokens, new_tokens, answers, arrival, patience) in enumerate(requests):
            if now == arrival:
                begun = [answer[: new_tokens - 1] for answer in answers]
                begins = range(1, 1 + min(shared_tokens, prompt_tokens))
                scheduling = SchedulingParams(priority=number % 3)
                parent = sequence(
                    number, prompt_tokens, new_tokens, begun, begins, stop_ids={STOP}, scheduling=scheduling
                )
                logs |= {(number, each.choice): list(each.token_ids) for each in (parent, *parent.siblings)}
                scheduler.add(parent)
            if patience is not None and now == arrival + patience:
                scheduler.remove(Attempt("m", number, 0))
                aborted.add(number)
        had_work = bool(scheduler.sequences)
        if not had_work and now > 30:
            break
        plan, tokens = model.step()

        assert bool(plan) == had_work
        assert len(plan) <= slots
        assert sum(chunk.stop - chunk.start for chunk in plan if chunk.stop - chunk.start > 1) <= chunk_tokens
        assert blocks.pages.held == len({page for running in scheduler.running for page in running.table.pages})
        for token in tokens:
            log = logs[token.attempt.log_id, token.choice]
            assert token.attempt.log_id not in aborted
            assert log[-1] != STOP
            assert (token.position, token.token_id) == (len(log), next_token(log, token.choice))
            log.append(token.token_id)

    assert (blocks.pages.held, blocks.slots.held) == (0, 0)
    for (number, _), log in logs.items():
        assert number in aborted or log[-1] == STOP or len(log) == sum(requests[number][:2])


def test_choices_share_the_work_and_the_full_pages_of_their_prompt():
    model = ToyModel(scheduler := Scheduler(BlockManager(100, 4, 4), chunk_tokens=50))
    scheduler.add(sequence(0, 22, 5, answers=[(), (), ()]))
    assert len(model.step()[1]) == 3
    assert (scheduler.tokens_computed, scheduler.blocks.pages.held) == (22, 5 + 3)


def test_choices_wait_until_all_of_them_have_room():
    model = ToyModel(scheduler := Scheduler(BlockManager(100, 4, 13), chunk_tokens=50))
    for number in range(5):
        scheduler.add(sequence(number, 10, 5, answers=[(), (), ()]))
    while model.step()[0]:
        pass
    assert scheduler.tokens_computed == 5 * (10 + 3 * 4)


def test_a_long_prompt_is_read_in_chunks_beside_a_running_stream():
    model = ToyModel(Scheduler(BlockManager(100, 4, 4), chunk_tokens=10))
    model.scheduler.add(sequence(0, 1, 50))
    model.step()
    model.scheduler.add(sequence(1, 25, 5))
    sizes = [[chunk.stop - chunk.start for chunk in model.step()[0]] for _ in range(4)]
    assert sizes == [[1, 10], [1, 10], [1, 5], [1, 1]]


def test_a_full_pool_is_relieved_by_reclaiming_first_and_then_by_preempting_the_youngest():
    scheduler = Scheduler(BlockManager(5, 4, 4), chunk_tokens=10)
    model, old, young = ToyModel(scheduler), sequence(0, 4, 16), sequence(1, 4, 16)
    leases = [scheduler.allocate(8, [])]
    scheduler.reclaim = lambda: bool(leases) and not leases.pop().release()
    scheduler.add(old)
    scheduler.add(young)
    while leases:
        model.step()
    assert scheduler.preemptions == 0
    while not scheduler.preemptions:
        model.step()
    assert (scheduler.running, list(scheduler.waiting), young.computed) == ([old], [young], 0)


def test_a_sequence_that_brings_its_kv_computes_only_the_rest():
    scheduler = Scheduler(BlockManager(10, 4, 4), chunk_tokens=10)
    arrived = sequence(0, 21, 5)
    arrived.table, arrived.computed = scheduler.allocate(21, []), 20
    scheduler.add(arrived)
    assert [(chunk.start, chunk.stop) for chunk in scheduler.schedule()] == [(20, 21)]


def test_a_stop_id_or_a_failed_sample_ends_only_that_sequence():
    scheduler = Scheduler(BlockManager(10, 4, 4), chunk_tokens=10)
    stops, fails, goes_on = sequence(0, 2, 5, stop_ids={9}), sequence(1, 2, 5), sequence(2, 2, 5)
    for each in (stops, fails, goes_on):
        scheduler.add(each)
    results = [SampledToken(stops.attempt, 2, 9), AttemptFailed(fails.attempt, ""), SampledToken(goes_on.attempt, 2, 9)]
    scheduler.commit(scheduler.schedule(), results)
    assert scheduler.running == [goes_on]


def test_streams_from_a_lost_node_go_ahead_of_prompts_that_wait():
    model = ToyModel(scheduler := Scheduler(BlockManager(50, 2, 1), 10))
    for number, answer in enumerate([(), (), (7,), (), (7,)]):
        scheduler.add(sequence(number, 3, 1 + len(answer), [answer]))
    assert [token.attempt.log_id for _ in range(5) for token in model.step()[1]] == [2, 4, 0, 1, 3]
