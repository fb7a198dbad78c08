"""Answers the programs' questions. An uncertain effect is settled truthfully, from the notes."""

from __future__ import annotations

from random import Random

from tenure import Pending, Session
from tenure.testing.programs.generator import NAMES
from tenure.testing.recorder import Recorder


def is_from_a_program(question: Pending) -> bool:
    return question.name.startswith((*NAMES, "settle", "sign off"))


async def answer(session: Session, question: Pending, recorder: Recorder, random: Random) -> None:
    """Does what the question's preview says, which may be to leave it open."""
    if question.kind == "confirmation":
        landed = [
            n["place"] for n in recorder.seen("landed", session.id, action=question.action_id)
        ]
        await recorder.resolve(session, question, "done" if landed else "retry", landed[:1] or None)
        return
    program, place = question.preview["program"], question.preview.get("place")
    says = question.preview.get("says") or random.choice(["yes", "no"])
    turns = {n["turn"] for n in recorder.seen("began", session.id, program=program)}
    times_shown = len(recorder.seen("shown", session.id, question=question.id))
    showing = {"program": program, "place": place, "question": question.id, "times": times_shown}
    recorder.note("shown", session.id, **showing)
    if says == "nothing" or (says == "yes to a retry" and len(turns) < 2):
        return
    if says == "interrupt":
        await session.interrupt()
    # A repeated answer succeeds although the question is closed, so that success would say nothing.
    elif not times_shown or question.id in [each.id for each in (await session.snapshot()).pending]:
        reply = session.deny if says == "no" else session.approve
        await reply(question.id, reason=place or question.id)
        recorder.note("answered", session.id, **showing)
