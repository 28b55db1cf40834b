from types import SimpleNamespace

from baton_common.protocol import messages
from baton_common.protocol.messages import Attempt, FindStreamCommand, KeepResponseCommand, ResponseStage, SampledToken
from baton_common.protocol.sampling_params import SamplingParams
from node_runtime.link.held_streams import GRACE_S, HeldStreams
from tests.support.master import IDLE


def started(held, key, attempt, **fields):
    stream, choices = messages.StreamPart(key, 2), (messages.ChoiceTokens(1, (7,)),)
    held.note_command(messages.GenerateCommand(attempt, (1,), 9, SamplingParams(), choices, stream=stream, **fields))
    held.note_report(messages.NodeReport(IDLE, (SampledToken(attempt, 2, 8, 1),)))


def find(held, key, master="other"):
    return held.find(FindStreamCommand(0, key, whole=True), master)


def test_an_output_is_held_while_it_runs_and_for_the_grace_period_after_its_master_is_lost():
    clock = SimpleNamespace(now=0.0)
    held = HeldStreams(lambda: clock.now)
    for key in "abc":
        started(held, key, Attempt("lost" if key < "c" else "alive", ord(key), 0))
    started(held, "d", Attempt("alive", 0, 0), handoff=messages.Handoff(messages.NO_ADDRESS, "decode-first", 1))
    held.detach("lost")
    clock.now = GRACE_S - 1
    assert find(held, "a").choices == (messages.HeldChoice(3, 1, (7, 8)),)
    clock.now = GRACE_S + 1
    held.note_report(messages.NodeReport(IDLE))
    assert [bool(find(held, key).choices) for key in "abcd"] == [True, False, True, False]


def test_a_record_never_goes_back_a_stage_and_says_whether_its_master_lives():
    held = HeldStreams(lambda: 0)
    held.attach("owner")
    held.keep(running := KeepResponseCommand("a", ResponseStage.RUNNING, "{}", "body"), "owner")
    assert [find(held, "a", asker).runs_elsewhere for asker in ("owner", "other")] == [False, True]
    held.detach("owner")
    assert not find(held, "a").runs_elsewhere
    started(held, "a", Attempt("other", 0, 0))
    held.keep(KeepResponseCommand("a", ResponseStage.DELETED, "", ""), "other")
    held.keep(running, "owner")
    assert find(held, "a") == messages.HeldStream(0, stage=ResponseStage.DELETED)


def test_the_oldest_records_make_way_in_a_flood_and_small_streams_stay():
    held, body = HeldStreams(lambda: 0), "x" * (16 << 20)
    started(held, "small", Attempt("lost", 0, 0))
    held.detach("lost")
    for number in range(20):
        held.keep(KeepResponseCommand(str(number), ResponseStage.ENDED, "{}", body), "owner")
    assert [number for number in range(20) if find(held, str(number)).body] == [17, 18, 19]
    assert find(held, "small").choices
