import pytest

from pd_master.api.bodies import parse_json


@pytest.mark.parametrize(
    "text", ["NaN", "[-Infinity]", r'"\ud800"', r'{"\udc00": 1}', "9" * 5000, "[" * 250 + "]" * 250], ids=len
)
def test_json_that_later_code_could_not_handle_is_refused(text):
    with pytest.raises(ValueError, match="at line 1"):
        parse_json(text)


def test_long_integers_surrogate_pairs_and_200_levels_of_nesting_are_parsed():
    assert parse_json(rf'[{10**40}, "\ud83d\ude00"]') == [10**40, "😀"]
    assert parse_json("[" * 200 + "]" * 200)
