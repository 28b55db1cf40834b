import pytest

from baton_common.errors import SetupError
from pd_master.api.api_keys import ApiKeys


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[keys.a]\nkey = "secret"', "'version'"),
        ('version = 2\n[keys.a]\nkey = "secret"', "'version'"),
        ("version = 1\n[keys.a]\nkey = secret", "line 3"),
        ('version = 1\n[keys.a]\nkey = "secret "', "keys.a.key"),
        ('version = 1\n[keys.a]\nkey = ""', "keys.a.key"),
        ('version = 1\n[keys.a]\nkey = "secret"\ntokens_a_minute = 5', "tokens_a_minute"),
        ('version = 1\n[keys."a\\nb"]\nkey = "secret"', "pattern"),
        ('version = 1\nkeys = {a = {key = "secret"}, b = {key = "secret"}}', "a and b the same key"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause_and_without_its_keys(text, cause, tmp_path):
    (tmp_path / "keys.toml").write_text(text)
    with pytest.raises(SetupError, match=cause) as caught:
        ApiKeys([], tmp_path / "keys.toml")
    assert "secret" not in str(caught.value)


def test_the_operators_key_has_no_policy_and_a_named_key_no_better_priority_than_its_own(tmp_path):
    (tmp_path / "keys.toml").write_text('version = 1\nkeys.a = {key = "k", best_priority = 3}')
    keys = ApiKeys(["own"], tmp_path / "keys.toml")
    assert [keys.tenant_of(key).priority(asked) for key in (b"own", b"k") for asked in (-1, 5)] == [-1, 5, 3, 5]
    assert keys.tenant_of(b"") is None
