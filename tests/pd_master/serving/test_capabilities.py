from dataclasses import replace

import pytest

from baton_common.protocol.messages import (
    CAPABILITIES,
    NO_ADDRESS,
    AttemptStarted,
    GenerateCommand,
    MediaItem,
    MigrateCommand,
)
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.cluster.registry import RegistrationRefused
from pd_master.errors import RequestError
from pd_master.serving.capabilities import require_capabilities
from pd_master.serving.request import ClientFieldNames, GenerationRequest
from pd_master.text.tokenizer import TokenizedPrompt
from tests.support.deployment import assert_error
from tests.support.master import DRAINING, FINGERPRINT, Master, commands, delivered

OTHER = {"fingerprint": replace(FINGERPRINT, backend="other"), "kv_address": NO_ADDRESS}
PLAIN = GenerationRequest(
    [TokenizedPrompt((1,))], 1, SamplingParams(), seeded=False, field_names=ClientFieldNames(grammar="response_format")
)


@pytest.mark.parametrize(
    ("capability", "field", "changes"),
    [
        ("logprobs", "logprobs", {"sampling": SamplingParams(top_logprobs=0)}),
        ("logprobs", "best_of", {"best_of": 2}),
        ("grammars", "response_format", {"sampling": SamplingParams(grammar="g")}),
        ("penalties", "repetition_penalty", {"sampling": SamplingParams(repetition_penalty=1.1)}),
        ("penalties", "presence_penalty", {"sampling": SamplingParams(presence_penalty=1)}),
        ("seeds", "seed", {"seeded": True}),
        ("media", "prompt", {"prompts": [TokenizedPrompt((1,), media_items=(MediaItem("0" * 32, (0,), 1),))]}),
    ],
)
def test_a_request_that_needs_more_than_some_node_has_is_refused(capability, field, changes):
    master, request = Master(), replace(PLAIN, **changes)
    able, unable = (
        master.join("unified", capabilities=each, **OTHER).info for each in (CAPABILITIES, CAPABILITIES - {capability})
    )
    require_capabilities(request, [able])
    with pytest.raises(RequestError, match="the other backend has no") as refusal:
        require_capabilities(request, [able, unable])
    assert (refusal.value.status, refusal.value.param) == (400, field)
    require_capabilities(replace(PLAIN, seeded=True, sampling=SamplingParams(temperature=0)), [unable])


def test_batons_own_engine_names_itself_and_has_no_options(unified):
    (node,) = unified.nodes()
    assert (node["backend"], "backend_options" in node["abilities"]) == ("baton", False)
    assert node["peak_memory_bytes"] > 1e7
    assert_error(unified.post("a", backend_options={"mirostat": 1}), 400, "backend_options")
    assert unified.post("a", backend_options={}).is_success


def test_a_cluster_has_one_engine():
    master = Master()
    master.join("unified", **OTHER)
    with pytest.raises(RegistrationRefused, match="mismatch in backend"):
        master.join("unified", fingerprint=replace(FINGERPRINT, weights="differ too"))


def test_a_draining_node_without_kv_to_move_gives_its_streams_back():
    master = Master()
    leaving, generation = master.join("unified", **OTHER), master.submit()
    staying = master.join("unified", **OTHER)
    actions = master.on_report(leaving, AttemptStarted(generation.attempt), load=DRAINING)
    assert ([node for node, _ in commands(actions, GenerateCommand)], commands(actions, MigrateCommand)) == (
        [staying],
        [],
    )


def test_a_stream_waits_longer_for_an_engine_that_is_slow_to_start():
    master = Master()
    node, _ = master.join("unified", start_s=100, **OTHER), master.submit()
    master.dispatcher.leave(node)
    assert master.dispatcher.registry.missing_roles == ["unified"]
    for now, errors in ((0, 0), (229, 0), (230, 1)):
        master.dispatcher.tick(now)
        assert len(delivered(master.actions())) == errors
