import pytest

from pd_master.config_server import MasterDirectory
from pd_master.errors import RequestError


def test_a_master_is_listed_for_as_long_as_it_announces_itself():
    directory = MasterDirectory()
    directory.add("a", now=0)
    directory.add("b", now=0)
    directory.add("a", now=8)
    assert [directory.listing(now).masters for now in (9, 15, 30)] == [("a", "b"), ("a",), ()]


def test_the_list_is_bounded_and_keeps_those_that_are_on_it():
    directory = MasterDirectory()
    for number in range(256):
        directory.add(str(number), now=0)
    with pytest.raises(RequestError, match="listed already"):
        directory.add("one more", now=0)
    directory.add("0", now=9)
    assert directory.listing(now=15).masters == ("0",)
