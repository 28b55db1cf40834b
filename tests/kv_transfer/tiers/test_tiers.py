import os
import random
import shutil
import stat

import pytest

from baton_common.errors import SetupError
from kv_transfer.tiers.disk import DiskTier
from kv_transfer.tiers.tier import HostTier
from tests.support.small_disk import filled, small_disk

SIZE, LIMIT = 8000, 100_000  # an entry takes 8,192 bytes of a disk


def name(number):
    return f"{number:032x}"


def content(number):
    return memoryview(random.Random(number).randbytes(SIZE))


def read(tier, number):
    return tier.get(name(number), into := memoryview(bytearray(SIZE))) and into == content(number)


def entry_files(folder):
    return sorted(folder.glob("kv-*/*"))


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_a_tier_keeps_the_most_recently_used_entries_that_fit(kind, tmp_path):
    tier = HostTier(LIMIT) if kind == "host" else DiskTier(tmp_path, "key", LIMIT)
    for number in range(40):
        assert tier.put(name(number), content(number))
        assert tier.touch(name(0))
    kept = [number for number in range(40) if read(tier, number)]
    assert kept == [0, *range(41 - len(kept), 40)]
    assert 0.8 * LIMIT <= len(kept) * SIZE <= LIMIT
    assert tier.names() == list(map(name, [*kept[1:], 0]))


def test_nodes_of_any_model_share_the_folders_limit_and_remove_nothing_but_entries(tmp_path):
    first, twin, other = (DiskTier(tmp_path, key, LIMIT) for key in ("one", "one", "two"))
    own_files = [tmp_path / name(1), next(tmp_path.glob("kv-*")) / "notes.txt"]
    for file in own_files:
        file.write_text("mine")
    first.put(name(1), content(1))
    assert read(twin, 1)
    assert not read(other, 1)
    for number in range(2, 60):
        (first, twin, other)[number % 3].put(name(number), content(number))
        assert sum(file.stat().st_size for file in entry_files(tmp_path)) <= LIMIT
    assert [file.read_text() for file in own_files] == ["mine"] * 2


def test_only_its_user_can_read_the_cache(tmp_path):
    DiskTier(root := tmp_path / "new", "key", LIMIT).put(name(1), content(1))
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(
    "damage",
    [
        lambda file, other: file.write_bytes(file.read_bytes()[:-1] + b"x"),
        lambda file, other: os.truncate(file, 100),
        lambda file, other: os.truncate(file, 0),
        lambda file, other: shutil.copy(other, file),
        lambda file, other: shutil.rmtree(file.parents[1]),
    ],
    ids=["a byte", "cut", "empty", "another entry", "no folder"],
)
def test_a_damaged_entry_is_a_miss_and_is_saved_again(damage, tmp_path):
    tier = DiskTier(tmp_path / "cache", "key", LIMIT)
    tier.put(name(1), content(1)), tier.put(name(2), content(2))
    damage(*entry_files(tmp_path / "cache"))
    assert not tier.get(name(1), memoryview(bytearray(SIZE)))
    assert not tier.touch(name(1))
    assert tier.put(name(1), content(1))
    assert read(tier, 1)


@pytest.mark.parametrize("usage", [b"", b"9" * 20, b"\xff" * 30])
def test_a_damaged_count_is_made_anew(usage, tmp_path):
    tier = DiskTier(tmp_path, "key", LIMIT)
    tier.put(name(1), content(1))
    (tmp_path / "usage").write_bytes(usage)
    tier.put(name(2), content(2))
    assert [read(tier, 1), read(tier, 2)] == [True, True]


def test_a_full_disk_is_a_miss_and_a_small_one_is_not_filled_up(tmp_path, caplog):
    with small_disk(tmp_path, 1) as disk:
        if disk is None:
            pytest.skip("there is no right to mount a file system")
        with filled(disk):
            tier = DiskTier(disk / "cache", "key", 10**9)
            assert not tier.put(name(0), content(0))
        assert "--kv-cache-dir" in caplog.text
        assert all(tier.put(name(number), content(number)) for number in range(300))
        assert read(tier, 299)
        assert shutil.disk_usage(disk).free > 40_000


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"Cannot use --kv-cache-dir .*file"):
        DiskTier(tmp_path / "file", "key", LIMIT)
