import numpy as np
import pytest

from common.messages import Address, Fingerprint
from common.wire import ProtocolError
from kv_transfer.manifest import Form, Lane, Manifest, Part, form_of, lanes_between
from model_engine.cache.state import StateSpec

FINGERPRINT, FOLLOWER = Fingerprint(*"ctwp"), Address("h", 1)


def manifest(*ranks):
    return Manifest(FINGERPRINT, tuple(tuple(Part(*part) for part in parts) for parts in ranks))


BY_HEADS = manifest([("a", 0, 3), ("b", 0, 3)], [("a", 3, 5), ("b", 3, 5)])
BY_LAYERS = manifest([("a", 0, 5)], [("b", 0, 5)])


def test_each_pair_of_ranks_with_heads_in_common_has_a_lane():
    assert lanes_between(BY_HEADS, BY_LAYERS, (FOLLOWER, None)) == (
        Lane(0, 0, (Part("a", 0, 3),), FOLLOWER),
        Lane(1, 0, (Part("a", 3, 5),), FOLLOWER),
        Lane(0, 1, (Part("b", 0, 3),)),
        Lane(1, 1, (Part("b", 3, 5),)),
    )
    assert [(lane.source, lane.target) for lane in lanes_between(BY_HEADS, BY_HEADS, (None, FOLLOWER))] == [
        (0, 0),
        (1, 1),
    ]


def test_a_head_that_two_ranks_hold_is_sent_once_and_received_twice():
    twice, once = manifest([("a", 0, 1)], [("a", 0, 1)]), manifest([("a", 0, 1)])
    assert len(lanes_between(twice, once, (None,))) == 1
    assert len(lanes_between(once, twice, (None, FOLLOWER))) == 2


def test_there_are_no_lanes_from_a_sender_that_lacks_a_head():
    assert lanes_between(manifest([("a", 0, 5), ("b", 1, 5)]), BY_LAYERS, (FOLLOWER, None)) == ()


@pytest.mark.parametrize("part", [Part("x", 3, 4), Part("a", 2, 4), Part("a", 4, 6), Part("a", 4, 4)])
def test_a_lane_may_name_only_what_its_rank_has(part):
    with pytest.raises(ProtocolError):
        form_of((part,), (StateSpec.attention("a", 2, 8, first_head=3),))


def test_a_state_of_several_sections_is_narrowed_in_each():
    spec = StateSpec("qkv", "slot", (1, 9), "float32", axis=1, head_widths=(1, 2), first_head=4)
    part = spec.narrowed(range(5, 7))
    assert (part.shape, np.arange(9)[None][spec.index_of(part)].tolist()) == ((1, 6), [[1, 2, 5, 6, 7, 8]])


def test_chunks_are_whole_tiles_wherever_they_can_be():
    form, positions, chunks = Form([StateSpec.attention("a", 160, 64)]), range(20, 240), []
    while positions:
        chunks.append(len(form.next_chunk(positions)))
        positions = positions[chunks[-1] :]
    assert chunks == [12, 96, 96, 16]
