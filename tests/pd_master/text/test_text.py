from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from pd_master.text.detokenizer import Detokenizer
from pd_master.text.stops import StopFilter, StopStrings
from tests.support.models import BOS, EOS, byte_tokenizer

BYTES = byte_tokenizer()
WORD, SPLIT = 256, 257

# In the style of Llama 2: a word carries the space before it, and a rare character falls back to its bytes.
PIECES = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": WORD}, []))
PIECES.decoder = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)


def stream(tokenizer, token_ids, prefix=()):
    detokenizer = Detokenizer(tokenizer, prefix, {BOS, EOS} if tokenizer is BYTES else set())
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.text(), st.integers(0, 3))
def test_text_comes_in_whole_characters_and_a_cut_one_is_dropped(text, prefix, cut):
    data = text.encode()[: -cut or None]
    assert "".join(stream(BYTES, data, prefix.encode())) == data.decode(errors="ignore")


@given(st.lists(st.integers(0, 256)), st.lists(st.integers(0, 256)), st.sampled_from([BYTES, PIECES]))
def test_text_goes_on_after_any_run_of_bad_bytes(prefix, token_ids, tokenizer):
    ending = [WORD, WORD] if tokenizer is PIECES else b" word"
    assert "".join(stream(tokenizer, [*token_ids, *ending], prefix)).endswith(" word")


def test_a_long_run_of_bad_bytes_or_special_tokens_is_not_held_for_ever():
    assert "".join(stream(BYTES, [0xFF] * 500)[:-1]).count("\ufffd") > 450
    assert "".join(stream(BYTES, [*b"a", *[EOS] * 500, *"é".encode()])) == "aé"


def test_a_continuation_keeps_its_leading_space_and_a_new_message_does_not():
    assert "".join(stream(PIECES, [WORD, WORD], prefix=[WORD])) == " word word"
    assert "".join(stream(PIECES, [WORD, WORD], prefix=[WORD, *"中文".encode()])) == " word word"
    assert "".join(stream(PIECES, [WORD, WORD])) == "word word"


def test_text_that_shares_a_token_with_a_cut_character_is_kept():
    tokenizer = Tokenizer(models.BPE({"a": 0, "bðŁ": SPLIT}, []))  # "b", and the first half of an emoji
    tokenizer.decoder = decoders.ByteLevel()
    assert stream(tokenizer, [0, SPLIT]) == ["a", "", "b"]


@given(st.lists(st.text("abc", max_size=4), min_size=1), st.text("abc", min_size=1, max_size=5))
def test_text_ends_just_before_the_stop_string_however_it_is_split(fragments, stop):
    stops, shown = StopFilter(StopStrings([stop], {})), ""
    for index, fragment in enumerate(fragments):
        shown += stops.add(fragment, 0, last=index == len(fragments) - 1)
        if stops.found:
            break
    assert shown == "".join(fragments).partition(stop)[0]
    assert stops.found == (stop if stop in "".join(fragments) else None)


def test_only_what_could_begin_a_stop_string_is_held_back():
    stops = StopFilter(StopStrings(["END", "\n\n"], {}))
    assert [stops.add(fragment, 0) for fragment in ("The E", "Nt", "\n", "x\n\nEND")] == ["The ", "ENt", "", "\nx"]
