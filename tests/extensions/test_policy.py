"""The policy file and the local rules."""

import threading

import pytest

import tenure
from tenure.extensions.broker import publishers
from tenure.extensions.broker.admission import LocalRules, decision_of
from tenure.extensions.broker.grants import Grants
from tenure.extensions.broker.rules import Request
from tests.extensions.agents import caller
from tests.extensions.support import StoreOf, grants_of, set_policy
from tests.support.waiting import until

BANK = '[resources.bank]\nurl = "https://bank.test"\n'
CORP = '[logins.corp]\nissuer = "https://id.test"\nclient_id = "tenure"\n'
ALL = '[[allow]]\nsubject = "*"\ncommand = "*"\n'


def allow(subject="local", command="pay.*", more=""):
    return f'[[allow]]\nsubject = "{subject}"\ncommand = "{command}"\n{more}\n'


def rules_of(home):
    return LocalRules(home, grants_of(home))


def decision(rules, caller="local", command="pay.charge", **more):
    try:
        rules.grants.refresh()
        return decision_of(rules.evaluate(Request(caller, command, **more)).reason)
    except tenure.TenureError as refusal:
        return decision_of(refusal)


@pytest.mark.parametrize(
    ("policy", "request_", "expected"),
    [
        ("", {}, "deny"),
        (allow(), {}, "allow"),
        (allow(), {"caller": "token:ci"}, "deny"),
        (allow("token:*"), {"caller": "token:ci"}, "allow"),
        (allow("token:ci"), {"caller": "acme/token:ci"}, "deny"),
        (allow("token:*"), {"caller": "acme/token:ci"}, "deny"),
        (allow("tenant:*"), {"caller": "acme/token:ci"}, "deny"),
        (allow("acme/token:ci"), {"caller": "acme/token:ci"}, "allow"),
        (allow("acme/token:ci"), {"caller": "token:ci"}, "deny"),
        (ALL + '[[deny]]\nsubject = "token:ci"', {"caller": "acme/token:ci"}, "deny"),
        (allow(), {"command": "payroll.run"}, "deny"),
        (allow(), {"operation": "program"}, "deny"),
        (allow(), {"operation": "describe"}, "deny"),
        (allow(), {"operation": "reconcile"}, "deny"),
        (allow(more='operation = "reconcile"'), {"operation": "reconcile"}, "allow"),
        (ALL + '[[deny]]\ncommand = ["other.*", "pay.charge"]', {}, "deny"),
        (BANK + ALL + '[[deny]]\nresource = "bank"', {"resource": "bank"}, "deny"),
        (BANK + ALL + '[[deny]]\nresource = "bank"', {}, "allow"),
        (ALL, {"resource": "bank"}, "deny"),
        (BANK + ALL, {"resource": "bank", "target": "https://old.test"}, "deny"),
        (allow(more="limit.cents = 100"), {"spend": {"cents": 100}}, "allow"),
        (allow(more="limit.cents = 100") + ALL, {"spend": {"cents": 101}}, "deny"),
        (allow(more="limit.cents = 100"), {"spend": {"pence": 1}}, "deny"),
        (allow(more="limit.cents = 100"), {"reads_only": True}, "allow"),
        (CORP + allow("corp:alice"), {}, "login_required"),
        (CORP + BANK + 'login = "corp"\n' + ALL, {"resource": "bank"}, "login_required"),
    ],
)
def test_the_rules_decide_by_subject_command_resource_and_limit(home, policy, request_, expected):
    set_policy(home, policy)

    assert decision(rules_of(home), **request_) == expected


def test_allow_covers_the_local_user_and_what_was_declared_at_the_time(home):
    set_policy(home, BANK + BANK.replace(".bank", ".vault"))
    ours, theirs = (f"ed25519:{digit * 64}" for digit in "ab")
    publishers.trust(home, "ours", ours)
    publishers.trust(home, "theirs", theirs)
    grants_of(home).allow("pay", ["run"], ["bank"], ours)
    rules, signed = rules_of(home), {"publisher": ours}

    assert decision(rules, resource="bank", **signed) == "allow"
    assert decision(rules, resource="vault", **signed) == "deny"
    assert decision(rules, "tenant:acme", **signed) == "deny"
    assert decision(rules, publisher=theirs) == "deny"


def test_a_revocation_beats_the_policy_until_it_is_lifted(home):
    set_policy(home, ALL)
    rules, grants = rules_of(home), grants_of(home)

    grants.revoke("pay")
    assert decision(rules) == decision(rules, "token:ci") == "deny"
    grants.forget("pay")
    assert decision(rules) == "allow"
    grants.revoke("pay.charge")
    assert (decision(rules), decision(rules, command="pay.find")) == ("deny", "allow")


def test_a_listing_of_tools_does_not_wait_for_a_store_that_hangs(home):
    answering, reads = threading.Event(), []

    class Hanging(StoreOf):
        def access_log(self, start):
            reads.append(start)
            assert len(reads) == 1 or answering.wait(60)
            return StoreOf(home).access_log(start)

    grants_of(home).revoke("pay")
    (grants := Grants(Hanging(home), home)).refresh_within(0)
    grants_of(home).forget("pay")
    for _ in range(3):
        grants.refresh_within(0)
        assert grants.status("pay").revoked
    until(lambda: len(reads) > 1)
    answering.set()
    grants.refresh()
    assert not grants.status("pay").revoked and len(reads) == 3


def test_damaged_grants_decide_nothing(home):
    set_policy(home, ALL)
    StoreOf(home).log_access(1, b"{")

    assert decision(rules_of(home)) == "undecided"


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        (ALL + "limit = {", "line 4"),
        (ALL + ALL + "limt.cents = 5", "line 7: allow.limt: no such key"),
        (ALL + 'limit.cents = "5"', "line 4"),
        (ALL + "limit.cents = nan", "line 4"),
        (ALL + "consent = true", "line 4"),
        (ALL + 'approvers = "token:boss"', "line 1: .*needs `consent`"),
        (ALL + 'consent = 5\napprovers = "boss"', "line 5: .*token:NAME"),
        (ALL + "service = true", r"line 1: .*\[service\]"),
        (ALL + '\n[[allow]]\ncommand = "*"', "line 5: allow.subject"),
        (ALL + '[[denny]]\ncommand = "*"', "line 4: denny"),
        (ALL + '[deny]\ncommand = "*"', "line 4: deny"),
        (ALL + '[[deny]]\ncommand = "pay"', "line 5: .*EXTENSION"),
        (ALL + '[[deny]]\ncommand = "a.b, c.d"', "line 5: .*matches nothing"),
        (ALL + '[[deny]]\nsubject = "alice"', "line 5: .*LOGIN:USER"),
        (ALL + "[[deny]]\ncommand = []", "line 5"),
        (BANK + '[[deny]]\nresource = [\n"bank",\n"bnak",\n]', r"line 4: .*resources.bnak"),
        (BANK.replace("https", "http"), "line 2: .*https"),
        (BANK + 'secret = "hunter2"', "line 3: .*never the secret itself"),
    ],
)
async def test_a_bad_policy_stops_the_start_and_names_the_line(home, policy, complaint):
    set_policy(home, policy)

    with pytest.raises(tenure.CannotStart, match=complaint) as caught:
        async with tenure.open(caller, home=home):
            pass
    assert "hunter2" not in str(caught.value)


def test_a_bad_edit_keeps_the_last_good_policy_and_a_good_one_applies(home, caplog):
    set_policy(home, ALL + '[[deny]]\ncommand = "pay.charge"')
    rules = rules_of(home)

    for bad in (ALL + "[[deny]]\ncommand = ", ""):
        set_policy(home, bad)
        assert (decision(rules), decision(rules, command="pay.find")) == ("deny", "allow")
    assert "line 5" in caplog.text

    set_policy(home, ALL)
    assert decision(rules) == "allow"
