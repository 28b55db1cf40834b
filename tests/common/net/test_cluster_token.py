import pytest

from baton_common.net.cluster_token import AuthChallenger, AuthResponder, ClusterToken, WrongClusterToken
from pd_master.api import cluster_auth
from pd_master.api.cluster_auth import ClusterTokenAuth

TOKEN = ClusterToken("secret")


def test_both_sides_prove_the_token_and_neither_sends_it():
    challenger = AuthChallenger(TOKEN, b"purpose")
    responder = AuthResponder(TOKEN, b"purpose", challenger.challenge)
    challenger.check(responder.answer)
    responder.check(challenger.proof(b"reply"), b"reply")
    assert b"secret" not in challenger.challenge + responder.answer + challenger.proof()
    for forgery, reply in ((challenger.proof(b"reply"), b"other"), (responder.answer[32:], b"")):
        with pytest.raises(WrongClusterToken):
            responder.check(forgery, reply)


@pytest.mark.parametrize(
    ("token", "purpose", "challenge"),
    [
        ("wrong", b"purpose", None),
        (None, b"purpose", None),
        ("secret", b"other", None),
        ("secret", b"purpose", bytes(32)),
    ],
)
def test_an_answer_is_good_for_one_token_purpose_and_challenge(token, purpose, challenge):
    challenger = AuthChallenger(TOKEN, b"purpose")
    with pytest.raises(WrongClusterToken):
        challenger.check(AuthResponder(ClusterToken(token), purpose, challenge or challenger.challenge).answer)


def test_a_routes_challenge_is_its_own_and_serves_once_and_for_a_short_time(monkeypatch):
    def answer(challenge):
        return f"Baton {challenge.hex()}.{AuthResponder(TOKEN, b'purpose', challenge).answer.hex()}"

    route = ClusterTokenAuth(TOKEN)
    used, late, foreign = (
        answer(route.challenge()),
        answer(route.challenge()),
        answer(ClusterTokenAuth(TOKEN).challenge()),
    )
    route.check(used, b"purpose")
    for authorization in (used, foreign):
        with pytest.raises(WrongClusterToken):
            route.check(authorization, b"purpose")

    later = cluster_auth.monotonic() + 31
    monkeypatch.setattr(cluster_auth, "monotonic", lambda: later)
    with pytest.raises(WrongClusterToken):
        route.check(late, b"purpose")
