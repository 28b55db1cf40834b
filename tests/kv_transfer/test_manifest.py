import numpy as np
import pytest

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address, ModelFingerprint
from kv_transfer.manifest import HeadRange, KvChannel, KvChunkLayout, KvHeadManifest, channels_between, chunk_layout
from model_engine.cache.state import LayerCacheSpec

FINGERPRINT, FOLLOWER = ModelFingerprint(*"ctwp"), Address("h", 1)


def manifest(*ranks):
    return KvHeadManifest(FINGERPRINT, tuple(tuple(HeadRange(*part) for part in parts) for parts in ranks))


BY_HEADS = manifest([("a", 0, 3), ("b", 0, 3)], [("a", 3, 5), ("b", 3, 5)])
BY_LAYERS = manifest([("a", 0, 5)], [("b", 0, 5)])


def test_each_pair_of_ranks_with_heads_in_common_has_a_channel():
    assert channels_between(BY_HEADS, BY_LAYERS, (FOLLOWER, None)) == (
        KvChannel(0, 0, (HeadRange("a", 0, 3),), FOLLOWER),
        KvChannel(1, 0, (HeadRange("a", 3, 5),), FOLLOWER),
        KvChannel(0, 1, (HeadRange("b", 0, 3),)),
        KvChannel(1, 1, (HeadRange("b", 3, 5),)),
    )
    assert [(channel.source, channel.target) for channel in channels_between(BY_HEADS, BY_HEADS, (None, FOLLOWER))] == [
        (0, 0),
        (1, 1),
    ]


def test_a_head_that_two_ranks_hold_is_sent_once_and_received_twice():
    twice, once = manifest([("a", 0, 1)], [("a", 0, 1)]), manifest([("a", 0, 1)])
    assert len(channels_between(twice, once, (None,))) == 1
    assert len(channels_between(once, twice, (None, FOLLOWER))) == 2


def test_there_are_no_channels_from_a_sender_that_lacks_a_head():
    assert channels_between(manifest([("a", 0, 5), ("b", 1, 5)]), BY_LAYERS, (FOLLOWER, None)) == ()


@pytest.mark.parametrize(
    "part", [HeadRange("x", 3, 4), HeadRange("a", 2, 4), HeadRange("a", 4, 6), HeadRange("a", 4, 4)]
)
def test_a_channel_may_name_only_what_its_rank_has(part):
    with pytest.raises(ProtocolError):
        chunk_layout((part,), (LayerCacheSpec.attention("a", 2, 8, first_head=3),))


def test_a_state_of_several_sections_is_narrowed_in_each():
    spec = LayerCacheSpec("qkv", "slot", (1, 9), "float32", axis=1, head_widths=(1, 2), first_head=4)
    part = spec.narrowed(range(5, 7))
    assert (part.shape, np.arange(9)[None][spec.index_of(part)].tolist()) == ((1, 6), [[1, 2, 5, 6, 7, 8]])


def test_chunks_are_whole_tiles_wherever_they_can_be():
    layout, positions, chunks = KvChunkLayout([LayerCacheSpec.attention("a", 160, 64)]), range(20, 240), []
    while positions:
        chunks.append(len(layout.next_chunk(positions)))
        positions = positions[chunks[-1] :]
    assert chunks == [12, 96, 96, 16]
