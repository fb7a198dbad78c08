"""What becomes of a waiting turn when its code changes."""

from pathlib import Path

import pytest

import tenure
from tenure import testing
from tenure.turn.replay import replay
from tests.deploys import shop
from tests.deploys.shop import BEFORE_THE_QUESTION, MAIL, V1, edited, held, ledger, running
from tests.support.sessions import logged, output, payloads, question
from tests.support.waiting import eventually

RENAMED_EFFECT = edited('effect("mail"', 'effect("notify"')
HARMLESS = {
    "a comment": V1 + "# A comment.",
    "an optional field": edited("usd: int", "usd: int\n    note: str | None = None"),
    "several fields": edited(
        *("usd: int", "usd: int\n    tags: list[str] = []\n    rush: bool = False"),
        *("order: Order\n", "order: Order\n    copies: int = 1\n"),
    ),
    "a renamed exception": edited("NoCoupon", "CouponMissing"),
    "a renamed exception and a new one": edited(
        *("NoCoupon", "CouponMissing", "class Fraud", "class Late(Exception): pass\nclass Fraud")
    ),
    "a moved exception": edited("class NoCoupon(Exception): pass", "from shop_errors import *"),
    "a renamed model": edited("Order", "Purchase"),
    "a removed step": edited('await turn.step("coupon", coupon, order)', "pass"),
}
MISFITS = {
    "asked for effect 'notify'": RENAMED_EFFECT,
    "asked for approval 'sure?'": edited('"ok?"', '"sure?"'),
    "never for approval 'ok?'": edited("if not await", "if order.usd > 50 and not await"),
    "currency: Field required": edited("usd: int", "usd: int\n    currency: str"),
    '"rush":true': edited(
        *("order: Order\n", "order: Order\n    rush: bool = False\n"),
        *("Letter(order)", "Letter(order, True)"),
    ),
    "The agent raised NameError": edited(MAIL, f"    oops\n{MAIL}"),
    "asked for question": edited(MAIL, f"    await turn.ask('Why?')\n{MAIL}"),
    "The agent returned": edited(MAIL, f"    return 'sorry'\n{MAIL}"),
    ": 7, and never asked for effect 'mail'": edited(
        *("class NoCoupon(Exception): pass", "", "    except NoCoupon:\n        pass\n", "")
    ),
}


@pytest.mark.parametrize("change", HARMLESS)
async def test_a_harmless_change_disturbs_nothing(change):
    asked = await shop.left_waiting()
    Path("shop_errors.py").write_text("class NoCoupon(Exception): pass")
    [checked] = await testing.check(shop.write(HARMLESS[change]), strict=True)
    assert (checked.session_id, checked.verdict) == ("s", "fits")
    async with running(HARMLESS[change]) as session:
        await session.approve(asked.id)
        assert await output(session, "1") == "refunded"
    assert ledger() == [*BEFORE_THE_QUESTION, "refund"]


@pytest.mark.parametrize("difference", MISFITS)
async def test_other_code_holds_the_turn_until_a_version_fits(difference):
    asked = await shop.left_waiting()
    with pytest.raises(AssertionError, match="1 of 1") as refusal:
        await testing.check(shop.write(MISFITS[difference]))
    assert difference in str(refusal.value)
    async with running(MISFITS[difference]) as session:
        await session.approve(asked.id)
        snapshot = await held(session)
    assert (snapshot.state, snapshot.pending) == ("PAUSED", [])
    assert difference in snapshot.waiting_for
    assert ledger() == BEFORE_THE_QUESTION
    async with running(V1 + "# Mended.") as session:
        assert await output(session, "1") == "refunded"
    assert ledger() == [*BEFORE_THE_QUESTION, "refund"]


async def test_under_the_same_version_the_turn_fails():
    asked = await shop.left_waiting(app_version="1")
    async with running(RENAMED_EFFECT, app_version="1") as session:
        await session.approve(asked.id)
        result = await session.result("1")
    assert result.outcome == "failed"
    assert "left the recorded path" in result.error


async def test_a_version_is_tried_once_and_again_on_a_resume():
    asked = await shop.left_waiting()
    async with running(RENAMED_EFFECT) as session:
        await session.approve(asked.id)
        await held(session)
    async with running(RENAMED_EFFECT) as session:
        assert (await session.send("more")).status == "queued"
        assert len(await payloads(session, "turn.held")) == 1
        await session.resume()
        await logged(session, "turn.held", 2)
        assert await session.interrupt()
        await logged(session, "turn.held", 3)
        await session.fail()
        assert (await session.result("1")).outcome == "cancelled"
        await question(session)  # The session is not left paused, so its next turn runs.


SEAT = edited(
    '    if not await turn.approve("ok?", preview=order):\n        return "denied"\n',
    """    try:
        await turn.approve("ok?", preview=order)
    finally:
        async with turn.cleanup():
            await turn.effect("release", did, "release")
""",
)


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize(
    "wrong", ['await turn.effect("audit", did, "audit")', "raise KeyError", "return"]
)
async def test_an_interrupt_under_code_that_does_not_fit_keeps_its_cleanup(wrong, paused):
    await shop.left_waiting(SEAT)
    async with running(edited(MAIL, f"    {wrong}\n{MAIL}", source=SEAT)) as session:
        if paused:
            await session.pause()
        await session.interrupt()
        assert "waits for code that can run its clean-up" in (await held(session)).held
    async with running(SEAT + "# mended") as session:
        assert (await session.result("1")).outcome == "cancelled"
        assert "cleanup" not in (await payloads(session, "turn.ended"))[0]
        assert (await session.snapshot()).state == ("PAUSED" if paused else "IDLE")
    assert ledger() == [*BEFORE_THE_QUESTION, "release"]


async def test_an_interrupt_ends_a_turn_whose_effects_the_code_has_come_past():
    asked = await shop.left_waiting(SEAT)
    async with running(edited('"ok?"', '"fine?"', source=SEAT)) as session:
        await session.interrupt()
        assert (await session.result("1")).outcome == "cancelled"
        assert [each["id"] for each in await payloads(session, "approval.requested")] == [asked.id]
    assert ledger() == [*BEFORE_THE_QUESTION, "release"]


OUTLASTS_THE_CANCEL = edited(
    MAIL,
    f"""    async def book():
        await turn.effect("book", did, "book")
        try:
            await turn.approve("ok?")
        except asyncio.CancelledError:
            return "stopped"

    async def release():
        did("releasing")
        await asyncio.Event().wait()

    try:
        await turn.step("book", book)
    finally:
        async with turn.cleanup():
            await turn.effect("release", release, idempotent=True)
{MAIL}""",
)


async def test_a_step_that_ended_after_the_cancel_answers_for_its_effects():
    async with running(OUTLASTS_THE_CANCEL, shutdown_timeout=0.05, cancel_timeout=600) as session:
        await session.send("go", input_id="1")
        await question(session)
        await session.interrupt()
        await eventually(lambda: "releasing" in ledger())
    quicker = edited("await asyncio.Event().wait()", 'did("released")', source=OUTLASTS_THE_CANCEL)
    async with running(quicker, cancel_timeout=600) as session:
        assert (await session.result("1")).outcome == "cancelled"
    assert ledger() == ["find", "coupon", "book", "releasing", "releasing", "released"]


async def test_a_retry_counts_for_the_version_whose_record_it_has():
    failing = edited("    if not await", "    1 / 0\n    if not await")
    async with running(failing, app_version="a") as session:
        await session.send("go", input_id="1")
        assert (await session.result("1")).outcome == "failed"
    async with running(V1, app_version="b") as session:
        await session.retry()
        await question(session)
        assert (await session.snapshot()).app_version == "a"


@pytest.mark.parametrize("before", ["pass", "await turn.sleep(0.01)"])
async def test_a_new_or_longer_sleep_that_the_turn_is_past_takes_no_time(before):
    asked = await shop.left_waiting(edited(MAIL, f"    {before}\n{MAIL}"))
    changed = edited(MAIL, f"    await turn.sleep(86400)\n{MAIL}")
    assert [each.verdict for each in await testing.check(shop.write(changed))] == ["fits"]
    async with running(changed) as session:
        await session.approve(asked.id)
        assert await output(session, "1") == "refunded"


async def test_an_edited_sleep_ends_when_the_old_one_does_and_the_next_is_slept(let_pass):
    source = "async def agent(turn):\n    for _ in 1, 2:\n        await turn.sleep({})"

    async def lengths():
        return [each["seconds"] for each in await payloads(session, "item.started")]

    async with running(source.format(3600), max_waiting=0) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
    let_pass(3600)
    async with running(source.format(86400)) as session:
        await logged(session, "item.started", 3)
        assert await lengths() == [3600, 0, 86400]


async def test_an_operator_can_fail_a_held_turn_and_retry_it():
    asked = await shop.left_waiting()
    async with running(RENAMED_EFFECT) as session:
        with pytest.raises(tenure.Conflict, match="no held turn"):
            await session.fail()
        await session.approve(asked.id)
        await held(session)
        await session.fail("we gave up")
        result = await session.result("1")
        assert (result.outcome, (await session.snapshot()).state) == ("failed", "FAILED")
        assert "we gave up" in result.error
        assert "'notify'" in result.error
    async with running(V1) as session:
        assert await output(session, (await session.retry()).input_id) == "refunded"
    assert ledger() == [*BEFORE_THE_QUESTION, "refund"]


BOOKING = (
    V1
    + """
async def wait(turn):
    await turn.sleep(3600)

async def agent(turn):
    await turn.effect("reserve", did, "reserve")
    try:
        await wait(turn)
        await turn.effect("ship", did, "ship")
    finally:
        async with turn.cleanup():
            await turn.effect("release", did, "release")
"""
)


@pytest.mark.parametrize(
    "edits",
    [
        (),
        ("async with turn.cleanup():", "if True:"),
        ("await wait(turn)", "await turn.step('wait', functools.partial(wait, turn), key=1)"),
    ],
    ids=["in a clean-up block", "in a plain finally", "with the fault inside a step"],
)
async def test_a_fault_of_the_new_code_undoes_nothing(edits, let_pass):
    first = "import functools" + edited(*edits, source=BOOKING)
    async with running(first) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
    let_pass(3600)
    faulty = edited("    await turn.sleep", "    oops\n    await turn.sleep", source=first)
    async with running(faulty) as session:
        assert "never" in (await held(session)).held
    assert ledger() == ["reserve"]
    async with running(first) as session:
        await output(session, "1")
    assert ledger() == ["reserve", "ship", "release"]


async def test_a_wrong_path_takes_no_signal_and_no_steering():
    reads = 'await turn.steering(), await turn.receive("paid")'
    first = edited('return "refunded"', f"return {reads}")
    asked = await shop.left_waiting(first)
    async with running(edited(MAIL, f"    {reads}\n{MAIL}", source=first)) as session:
        await session.steer("hurry")
        await session.signal("paid", 30)
        await session.approve(asked.id)
        await held(session)
    async with running(first) as session:
        assert await output(session, "1") == [["hurry"], 30]


async def test_a_step_of_a_wrong_path_leaves_no_result_for_the_right_one():
    look = 'await turn.step("look", lambda: pathlib.Path("ledger").read_text().split()[-1])'
    first = edited('return "refunded"', f"return {look}")
    asked = await shop.left_waiting(first)
    second = edited(MAIL, f"    {look}\n    await turn.sleep(0)\n    oops\n{MAIL}", source=first)
    async with running(second) as session:
        await session.approve(asked.id)
        await held(session)
    async with running(first) as session:
        assert await output(session, "1") == "refund"


LEAVES_A_TASK = """
import asyncio, functools, pathlib

async def aside(turn, start=lambda call: call):
    if pathlib.Path("slow").exists():
        await asyncio.Event().wait()
    await start(turn.approve("aside"))

async def agent(turn):
    task = asyncio.create_task({})
    await turn.approve("ok?")
    return "done"
"""


@pytest.mark.parametrize(
    "work",
    [
        "aside(turn)",
        "aside(turn, asyncio.create_task)",
        "turn.step('s', functools.partial(aside, turn), key=1)",
    ],
)
async def test_a_task_that_is_left_running_may_be_slower_on_the_replay(work):
    first = LEAVES_A_TASK.format(work)
    async with running(first) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
        asked = {each.name: each.id for each in (await session.snapshot()).pending}
    assert asked.keys() == {"aside", "ok?"}
    Path("slow").touch()
    async with running(first + "# A comment.") as session:
        await session.approve(asked["ok?"])
        assert await output(session, "1") == "done"


TIMES_OUT = """
import asyncio, pathlib

async def aside(turn):
    if pathlib.Path("slow").exists():
        await asyncio.sleep(0.2)
    await turn.approve("aside")

async def agent(turn):
    await asyncio.gather(aside(turn), {})
"""


@pytest.mark.parametrize(
    "wait", ["turn.receive('paid', timeout=3600)", "asyncio.wait_for(turn.receive('paid'), 3600)"]
)
async def test_a_turn_that_would_fail_anyway_is_not_held_for_a_slower_task(
    wait, let_pass, monkeypatch
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 600)
    first = TIMES_OUT.format(wait)
    async with running(first) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
    let_pass(3600)
    Path("slow").touch()
    async with running(first + "# A comment.") as session:
        assert "TimeoutError" in (await session.result("1")).error


async def test_a_failure_on_new_ground_is_an_ordinary_one():
    asked = await shop.left_waiting()
    async with running(edited('return "refunded"', "oops")) as session:
        await session.approve(asked.id)
        assert "NameError" in (await session.result("1")).error


async def test_a_rollback_holds_a_turn_that_the_newer_code_has_added_to():
    asked = await shop.left_waiting()
    more = '    await turn.effect("audit", did, "audit")\n    await turn.approve("really?")\n'
    second = edited('    await turn.effect("refund"', f'{more}    await turn.effect("refund"')
    async with running(second) as session:
        await session.approve(asked.id)
        asked = await question(session)
    async with running(V1) as session:
        await session.approve(asked.id)
        assert "'audit'" in (await held(session)).held
    async with running(second) as session:
        assert await output(session, "1") == "refunded"


PATCHED = edited(
    MAIL,
    f"""    if await turn.patched("audit"):
        await turn.effect("audit", did, "audit")
{MAIL}""",
    'return "refunded"',
    'return [await turn.patched("audit"), await turn.patched("later")]',
)


async def test_patched_is_false_only_for_a_turn_that_has_passed_it():
    asked = await shop.left_waiting()
    await testing.check(shop.write(PATCHED), strict=True)
    async with running(PATCHED, max_waiting=0) as session:
        await session.approve(asked.id)
        assert await output(session, "1") == [False, True]
        assert ledger() == [*BEFORE_THE_QUESTION, "refund"]

        await session.send("go", input_id="2")
        await logged(session, "turn.suspended", len(await payloads(session, "turn.resumed")) + 1)
        await session.approve((await question(session)).id)
        assert await output(session, "2") == [True, True]
        assert ledger()[4:] == ["find", "coupon", "audit", "mail", "refund"]
        assert await payloads(session, "turn.patched") == [
            {"name": "audit", "value": False},
            {"name": "audit", "value": True},
        ]


async def test_patched_is_false_while_only_an_open_call_is_unasked(let_pass):
    first = "async def agent(turn):\n    took = None\n    await turn.sleep(3600)\n    return took"
    async with running(first) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
    let_pass(3600)
    async with running(edited("None", 'await turn.patched("x")', source=first)) as session:
        assert await output(session, "1") is False


async def test_an_effect_that_has_become_a_step_does_not_run_again():
    asked = await shop.left_waiting()
    async with running(edited('effect("mail"', 'step("mail"')) as session:
        await session.approve(asked.id)
        assert "never for effect 'mail'" in (await held(session)).held
    assert ledger() == BEFORE_THE_QUESTION


async def test_a_check_sees_past_an_approval_that_an_effect_is_gone():
    await shop.left_waiting()
    with pytest.raises(AssertionError, match=r"Once it is approved: .* never for effect 'mail'"):
        await testing.check(shop.write(edited(MAIL, f"    # {MAIL}")))


async def test_a_check_runs_no_new_step_and_says_that_it_cannot_tell():
    asked = await shop.left_waiting()
    second = edited(MAIL, f'    await turn.step("look", did, "look")\n{MAIL}')
    [checked] = await testing.check(shop.write(second))
    assert checked.verdict == "unknown"
    assert "a new step, 'look'" in checked.reason
    with pytest.raises(AssertionError):
        await testing.check("shop.py:agent", strict=True)
    assert ledger() == BEFORE_THE_QUESTION
    async with running(second) as session:
        await session.approve(asked.id)
        assert await output(session, "1") == "refunded"


PAYS_TWO = edited(
    MAIL,
    f"""    async def pay_all():
        for payee in "ab":
            await turn.effect("pay", lambda usd: did(payee), 5)
            if payee == "a":
                await turn.approve("ok?")

    heartbeat = asyncio.create_task(asyncio.sleep(600))
    await asyncio.create_task(pay_all())
    return heartbeat.cancel()
{MAIL}""",
)


async def test_a_renamed_task_goes_on_with_its_lookalikes_beside_a_heartbeat(monkeypatch):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    asked = await shop.left_waiting(PAYS_TWO)
    async with running(edited("pay_all", "pay_each", source=PAYS_TWO)) as session:
        await session.approve(asked.id)
        await output(session, "1")
    assert ledger() == ["find", "coupon", "a", "b"]
