"""Inputs that turns send to other sessions, in backups and exports."""

import tenure
from tests.maintenance.clerk import command, reported
from tests.support.sessions import logged, output, output_of, question


async def test_a_restored_turn_sends_an_input_whose_effects_wait_for_a_person(world):
    async def agent(turn):
        if turn.session_id == "warehouse":
            return await turn.effect("ship", world.write, "shipped")
        await turn.receive("paid")
        await turn.send("warehouse", "ship it", input_id="order")
        return None

    async with tenure.open(agent) as runtime:
        await runtime.session("customer").send("buy", input_id="m")
        await logged(runtime.session("customer"), "turn.suspended")
    await command("backup", "copy")
    async with tenure.open(agent) as runtime:
        await runtime.session("customer").signal("paid")
        await output(runtime.session("customer"), "m")
        await output(runtime.session("warehouse"), "order")

    async with tenure.open(agent, home="copy") as runtime:
        await runtime.session("customer").signal("paid")
        await output(runtime.session("customer"), "m")
        assert (await question(runtime.session("warehouse"))).kind == "confirmation"
    assert world.lines() == ["shipped"]


async def test_the_export_of_a_session_leaves_out_those_that_it_only_sent_to():
    async def agent(turn):
        if turn.text == "buy":
            await turn.send("warehouse", "ship it")
            await turn.signal("another customer", "referred")
            await turn.child("default", "help")

    async with tenure.open(agent) as runtime:
        await output_of(runtime.session("customer"), "buy")
    await command("export", "out.jsonl", "--session", "customer")
    await command("import", "out.jsonl", "--home", "new")
    listed = await reported("sessions", "--home", "new")
    assert [each["id"].partition("/")[0] for each in listed] == ["customer", "customer"]
