import numpy as np
import pytest

from model_engine.cache.latents import LatentPool, OutOfPages

SHAPE = 4, 64, 64


def frames(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *SHAPE)).astype(np.float16)


@pytest.fixture
def pool():
    return LatentPool(num_pages=8, frames_per_page=4, frame_shape=SHAPE, dtype=np.float16)


def counts(pool):
    return pool.pages.free, pool.pages.cached, pool.pages.held


def test_sixteen_frames_come_back_from_pages_that_are_not_neighbours(pool):
    for name in "abcd":
        pool.allocate(name, 5)
    pool.append("b", frames(5, seed=1))
    for name in "ac":
        pool.free_sequence(name)
    table = pool.allocate("clip", 16)
    assert sorted(table) == [0, 1, 4, 5]
    for part in np.split(frames(16), [3, 9]):
        pool.append("clip", part)
    assert pool.read("clip").tobytes() == frames(16).tobytes()
    assert pool.read("clip", 3, 10).tobytes() == frames(16)[3:10].tobytes()
    assert pool.read("b").tobytes() == frames(5, seed=1).tobytes()


def test_freeing_is_idempotent(pool):
    pool.allocate(1, 16)
    pool.allocate(2, 1)
    for sequence_id in (1, 1, "unknown"):
        pool.free_sequence(sequence_id)
    assert counts(pool) == (7, 0, 1)


def test_too_many_frames_change_nothing_and_the_error_has_the_numbers(pool):
    pool.allocate(1, 17)
    with pytest.raises(OutOfPages, match="4 pages of the latent pool are needed, and 3 are free"):
        pool.allocate(2, 16)
    assert (counts(pool), 2 in pool) == ((3, 0, 5), False)


def test_a_digest_shares_pages_which_stay_until_their_room_is_needed(pool):
    table = pool.allocate(1, 14, digest="clip")
    pool.append(1, frames(14))
    assert (pool.allocate(2, 14, digest="clip"), pool.written(2)) == (table, 14)
    pool.free_sequence(1)
    assert counts(pool) == (4, 0, 4)
    pool.free_sequence(2)
    assert counts(pool) == (4, 4, 0)

    pool.allocate(3, 24)
    pool.append(3, frames(24, seed=1))
    pool.free_sequence(3)
    pool.allocate(4, 14, digest="clip")
    assert pool.read(4).tobytes() == frames(14)[:8].tobytes()


def test_a_page_that_was_left_half_written_is_not_kept(pool):
    pool.allocate(1, 16, digest="clip")
    pool.append(1, frames(6))
    pool.free_sequence(1)
    pool.allocate(2, 16, digest="clip")
    assert pool.written(2) == 4


def test_misuse_is_an_error(pool):
    pool.allocate(1, 2)
    for error, complaint, misuse in (
        (ValueError, "has pages already", lambda: pool.allocate(1, 2)),
        (ValueError, "at least one frame", lambda: pool.allocate(2, 0)),
        (ValueError, "room for 2 frames", lambda: pool.append(1, frames(3))),
        (ValueError, r"these are \(1, 64, 64\)", lambda: pool.append(1, frames(1)[:, 0])),
        (IndexError, "0 are written", lambda: pool.read(1, 0, 1)),
    ):
        with pytest.raises(error, match=complaint):
            misuse()
