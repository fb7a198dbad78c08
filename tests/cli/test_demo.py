from pathlib import Path

from tests.cli.commands import command, parsed


def test_the_demo_kills_a_process_in_mid_refund_and_ends_with_one_refund():
    told = command("demo", "--home", "demo")
    for expected in ("coalesced into", "CONFLICT", "died of SIGKILL", "ran again: none"):
        assert expected in told
    (refund,) = parsed(Path("demo/ledger.jsonl").read_text())
    events = parsed(command("tail", "customer-42", "--home", "demo", "--json"))
    by_type = {event["type"]: event["payload"] for event in events}
    assert by_type["session.recovery.scanned"]["needs_confirmation"] == 1
    assert by_type["item.needs_confirmation"]["action_id"] == refund["key"]
    assert refund["reference"] in by_type["turn.ended"]["output"]
    assert "not empty" in command("demo", "--home", "demo", status=78)
