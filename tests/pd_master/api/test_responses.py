from hypothesis import example, given
from hypothesis import strategies as st

from pd_master.api.responses import encode_json, encode_json_in_slices

VALUES = st.recursive(
    st.none() | st.integers(-5, 5) | st.text(max_size=3),
    lambda values: st.lists(values) | st.dictionaries(st.text(max_size=3), values),
)


@given(VALUES, st.integers(0, 4))
@example({"long": list(range(1000)), "empty": []}, 1)
def test_encoding_in_pieces_gives_the_same_text(value, depth):
    assert encode_json_in_slices(value, depth) == encode_json(value)
