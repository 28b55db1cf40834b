"""The step loop, run by the test, with a master that only collects reports."""

import threading
import time

import pytest

from baton_common import grammars
from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import (
    AbortCommand,
    Attempt,
    AttemptFailed,
    ChoiceTokens,
    DropChoiceCommand,
    GenerateCommand,
    PromptLogprobs,
    SampledToken,
)
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import ModelSettings, NodeSettings
from model_engine.loader import load_engine
from node_runtime.inbox import StepLoopInbox
from node_runtime.node import NodeStepLoop
from tests.support.deployment import eventually

PLAIN, FORMED = Attempt("m", 0, 0), Attempt("m", 1, 0)


@pytest.fixture
def may_compile(monkeypatch):
    """Grammars take until this is set."""

    def slowly(grammar, vocabulary):
        event.wait()
        return grammars.compile_grammar(grammar, vocabulary)

    event = threading.Event()
    monkeypatch.setattr("node_runtime.admission.compile_grammar", slowly)
    yield event
    event.set()


@pytest.fixture
def node(tiny_model, cache_dir, may_compile):
    checkpoint = Checkpoint(ModelSettings(str(tiny_model), cache_dir=cache_dir))
    settings = NodeSettings(kv_tokens=1024, threads=1, chunk_tokens=1000)
    engine = load_engine(checkpoint, settings)
    vocabulary = grammars.grammar_vocabulary(checkpoint, checkpoint.load_tokenizer())
    node = NodeStepLoop("unified", engine, StepLoopInbox(), lambda *_: [], None, time.monotonic, vocabulary=vocabulary)
    node.reports = []
    node.outbox.attach("m", node.reports.append)
    return node


def finish_compiling(node):
    eventually(node.inbox._tasks.qsize)
    node.inbox.run_pending(wait_s=0)


def run(node, kind):
    node.reports.clear()
    while node.step():
        pass
    return [event for report in node.reports for event in report.events if isinstance(event, kind)]


def test_other_streams_go_on_while_a_grammar_is_compiled_and_a_drop_meanwhile_is_kept(node, may_compile):
    node.handle(
        GenerateCommand(FORMED, (1,), 4, SamplingParams(grammar='start: "aaaaa"'), (ChoiceTokens(0), ChoiceTokens(1)))
    )
    node.handle(GenerateCommand(PLAIN, (1,), 4, SamplingParams()))
    node.handle(DropChoiceCommand(FORMED, 0))
    assert [token.attempt for token in run(node, SampledToken)] == [PLAIN] * 3
    assert node.load_for("m").running == 1

    may_compile.set()
    finish_compiling(node)
    assert [(token.choice, token.token_id) for token in run(node, SampledToken)] == [(0, 97)] + [(1, 97)] * 3


def test_an_order_that_is_aborted_while_its_grammar_is_compiled_never_runs(node, may_compile):
    node.handle(GenerateCommand(FORMED, (1,), 4, SamplingParams(grammar='start: "a"')))
    node.handle(AbortCommand(FORMED))
    may_compile.set()
    finish_compiling(node)
    assert (run(node, SampledToken), node.load_for("m").running) == ([], 0)


def test_a_grammar_that_does_not_compile_is_blamed(node, may_compile):
    may_compile.set()
    node.handle(GenerateCommand(FORMED, (1,), 4, SamplingParams(grammar="start: missing")))
    finish_compiling(node)
    assert [failure.cause for failure in run(node, AttemptFailed)] == ["grammar"]


@pytest.mark.parametrize(
    "options",
    [{"stop_ids": {999}}, {"choices": (ChoiceTokens(0, (999,)),)}, {"sampling": SamplingParams(logit_bias=((-1, 1),))}],
    ids=["stop", "answer", "bias"],
)
def test_an_id_outside_the_vocabulary_reaches_no_kernel(options, node):
    node.handle(GenerateCommand(PLAIN, (1,), 4, **{"sampling": SamplingParams(), **options}))
    assert ["vocabulary" in failure.reason for failure in run(node, AttemptFailed)] == [True]


def test_one_long_steps_logprobs_come_in_order_in_several_reports(node):
    node.handle(GenerateCommand(PLAIN, (1,) * 200, 200, SamplingParams(top_logprobs=1), logprobs_from=10))
    assert [(part.position, len(part.entries)) for part in run(node, PromptLogprobs)] == [(10, 64), (74, 64), (138, 62)]
    assert max(sum(isinstance(each, PromptLogprobs) for each in report.events) for report in node.reports) == 1
    assert node.load_for("m").pages.held == 0
