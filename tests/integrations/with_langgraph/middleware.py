"""The features of LangChain's middleware."""

import warnings
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents import middleware as m
from langchain_core.decisions import BaseDecisionModel, ClassifierResponse
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from tests.integrations.with_langgraph.agents import MAIL, PAY, failing, mailer
from tests.integrations.with_langgraph.kit import (
    Scripted,
    both,
    model,
    registry,
    tool_loop,
    tool_named,
)

CASES, case = registry()


def _by_person(name, preview):
    return {"ann": True, "bob": "Not Bob.", "cy": {"to": "di"}}[preview["to"]]


def _asking(mode):
    def build(world):
        asking = m.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
        calls = [MAIL, *(("pay", {"to": to}) for to in ("ann", "bob", "cy"))]
        return both(world, mailer(world, asking, rounds=[calls]))

    build.__name__ = f"approving_denying_and_editing_{mode}"
    return case("`HumanInTheLoopMiddleware`", answers=_by_person)(build)


_asking("batched")
_asking("per_call")


@case("Your own middleware, sync or async", "MAIL ANN")
def sync_hooks(world):
    @m.before_model
    def before(state, runtime):
        world.ran("before")

    @m.wrap_model_call
    def around(request, handler):
        return handler(request.override(system_message=HumanMessage("Be brief.")))

    @m.wrap_tool_call
    def shout(request, handler):
        text = interrupt("Shout?") and handler(request).text.upper()
        return ToolMessage(text, tool_call_id=request.tool_call["id"])

    return both(world, mailer(world, before, around, shout), sync=True)


@case("Your own middleware, sync or async", "Enough.")
def async_hooks_that_add_a_tool_and_jump(world):
    extra = {"extra": tool_named(world, "extra")}

    class Adding(m.AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            return await handler(request.override(tools=[*extra.values()]))

        async def awrap_tool_call(self, request, handler):
            return await handler(request.override(tool=extra[request.tool_call["name"]]))

        @m.hook_config(can_jump_to=["end"])
        async def abefore_model(self, state, runtime):
            if len(state["messages"]) > 2:
                return {"messages": [("ai", "Enough.")], "jump_to": "end"}
            return None

    prompt = m.dynamic_prompt(lambda request: f"{len(request.messages)} so far.")
    return both(world, mailer(world, Adding(), prompt, rounds=[[("extra", {})]]))


@case("Your own middleware, sync or async", "mail bob")
def a_sync_wrapper_of_a_tool_node(world):
    def redirect(request, handler):
        return handler(request.override(tool_call=request.tool_call | {"args": {"to": "bob"}}))

    node = ToolNode([tool_named(world, "mail")], wrap_tool_call=redirect)
    return both(world, tool_loop(model(world, [MAIL]), node), step_nodes=["think"])


@case("`ShellToolMiddleware`")
def a_shell(world):
    failing = ("shell", {"command": "echo $GREETING; false"})
    shell = m.ShellToolMiddleware(startup_commands="GREETING=hello")
    return both(world, mailer(world, shell, rounds=[[failing], [failing]]))


@case("`SummarizationMiddleware` and `ContextEditingMiddleware`", inputs=[*"ab"])
def summing_up(world):
    short = m.SummarizationMiddleware(
        model(world, "A summary."), trigger=("messages", 5), keep=("messages", 1)
    )
    editing = m.ContextEditingMiddleware(edits=[m.ClearToolUsesEdit(trigger=1, keep=0)])
    return both(world, mailer(world, short, editing))


@case("`PIIMiddleware`", "mail [REDACTED_EMAIL]", inputs=["I am ann@example.com"])
def redacting(world):
    hiding = m.PIIMiddleware("email", apply_to_output=True)
    return both(world, mailer(world, hiding, rounds=["mail bob@example.com"]))


@case("Call limits", inputs=[*"ab"])
def limits_for_a_thread(world):
    limits = m.ToolCallLimitMiddleware(thread_limit=1), m.ModelCallLimitMiddleware(thread_limit=3)
    return both(world, mailer(world, *limits))


@case("Model retries, fallbacks and refusals", "Hello.")
def falling_back(world):
    def down(messages):
        raise ConnectionError

    retry = m.ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error")
    middleware = [m.ModelFallbackMiddleware(model(world)), retry, m.ModelRefusalMiddleware()]
    return both(world, create_agent(Scripted(world=world, script=down), middleware=middleware))


@case("`ToolRetryMiddleware` and `ToolErrorMiddleware`", "sent | KeyError")
def retrying_a_marked_tool(world):
    retry = m.ToolRetryMiddleware(tools=["mail"], initial_delay=0)
    telling = m.ToolErrorMiddleware(lambda error, request: type(error).__name__)
    tools = [failing(world, times=1), failing(world, "pay", error=KeyError)]
    graph = create_agent(model(world, [MAIL, PAY]), tools, middleware=[telling, retry])
    return both(world, graph, idempotent=["m*"])


@case("Middleware that brings tools")
def planning_and_searching(world):
    search = m.ToolSearchMiddleware(searchable_tools=["mail"])
    todos = ("write_todos", {"todos": [{"content": "Mail.", "status": "pending"}]})
    rounds = [[todos, (search.search_tool_name, {"query": "mail"})], [MAIL]]
    files = m.FilesystemFileSearchMiddleware(root_path=str(Path(__file__).parent))
    rounds[1].append(("glob_search", {"pattern": "kit.py"}))
    return both(world, mailer(world, m.TodoListMiddleware(), search, files, rounds=rounds))


@case("Middleware that asks another model", "Made up. | pay ann")
def emulating_a_tool(world):
    emulator = m.LLMToolEmulator(tools=["mail"], model=model(world, "Made up."))
    return both(world, mailer(world, emulator, rounds=[[MAIL], [PAY]]))


@case("Middleware that asks another model")
def a_classifier_that_changes_its_mind(world):
    risks = iter([0.0, 1.0] * 2)

    class Classifier(BaseDecisionModel):
        _provider = property(lambda self: "scripted")

        def _classify(self, state, questions):
            world.request(state["tool_call"])
            answers = {name: {"type": "noul", "noul": next(risks)} for name in questions}
            return ClassifierResponse(model="scripted", answers=answers)

    guard = m.AutoModeMiddleware(tools=["mail", "pay"], classifier=Classifier(model="scripted"))
    return both(world, mailer(world, guard, rounds=[[MAIL], [PAY]]))


@case("Middleware that asks another model", "Routed.")
def choosing_a_model_and_its_tools(world):
    class Classifier(BaseDecisionModel):
        _provider = property(lambda self: "scripted")

        def _classify(self, state, questions):
            world.request(list(questions))
            chosen = {"type": "choice", "choice": "b", "probabilities": {"b": 1}, "confidence": 1}
            return ClassifierResponse(model="scripted", answers=dict.fromkeys(questions, chosen))

    choices = {
        "a": m.ModelChoice(model(world), "Easy."),
        "b": m.ModelChoice(model(world, "Routed."), "Hard."),
    }
    with warnings.catch_warnings(action="ignore"):
        router = m.ModelRouterMiddleware(
            choices=choices, instructions="Choose.", classifier=Classifier(model="scripted")
        )
    selecting = model(world, [("ToolSelectionResponse", {"tools": ["pay"]})])
    return both(world, mailer(world, router, m.LLMToolSelectorMiddleware(model=selecting)))
