"""The features of subgraphs, and those that are refused."""

from itertools import count
from typing import Annotated, TypedDict

from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, Overwrite, interrupt

from tenure.integrations.langgraph import durable
from tests.integrations.differential import Agents
from tests.integrations.with_langgraph.graphs import AT_ONCE, EMPTY, Log, logging
from tests.integrations.with_langgraph.kit import both, chain, registry

CASES, case = registry()


@case("Subgraphs", "3 True", "7 True", inputs=["a", "b"])
def a_subgraph_that_asks(world):
    def mail(state):
        world.ran("mail")
        return {"messages": [("ai", "mailed")]}

    def ask(state):
        return {"messages": [("ai", str(interrupt("Go on?")))]}

    def tell(state):
        return {"messages": [("ai", f"{len(state['messages'])} {state['messages'][-1].text}")]}

    graph = chain(MessagesState, ("inner", chain(MessagesState, mail, ask)), tell)
    return both(world, graph, step_nodes=["ask", "tell"], effect_nodes=["mail"])


def mails_only_once(alone):
    """A retry runs no finished effect again."""
    alone.runs.remove(next(run for run in alone.runs if run[0] == "mail"))


@case("Subgraphs", {"log": ["mail", "fetched"]}, inputs=EMPTY, differs=mails_only_once)
def a_subgraph_that_is_tried_again(world):
    tries = count()

    def fetch(state):
        if not next(tries):
            raise ConnectionError
        return {"log": ["fetched"]}

    inner = chain(Log, logging(world, "mail"), fetch)
    graph = StateGraph(Log).add_node("inner", inner, retry_policy=AT_ONCE).add_edge(START, "inner")
    return both(world, graph.compile(), step_nodes=["fetch"], effect_nodes=["mail"])


@case("A graph that a node calls", {"log": ["mail", True]}, inputs=EMPTY)
def a_question_after_a_called_graph(world):
    inner = chain(Log, logging(world, "mail"))

    def outer(state):
        return {"log": [*inner.invoke({"log": []})["log"], interrupt("Go on?")]}

    return both(world, chain(Log, outer), step_nodes=["outer"])


@case("A graph that a node calls", {"log": ["mail"]}, inputs=EMPTY, differs=mails_only_once)
def a_retry_after_a_called_graph(world):
    failures = [ConnectionError()]

    def fetch(state):
        if failures:
            raise failures.pop()

    inner = chain(Log, logging(world, "mail"), fetch)

    async def outer(state):
        return await inner.ainvoke(state)

    graph = StateGraph(Log).add_node(outer, retry_policy=AT_ONCE).add_edge(START, "outer")
    return both(world, graph.compile(), step_nodes=["outer", "fetch"])


def _mails_and_asks(world):
    def mail(state):
        world.ran("mail", state["log"])

    return chain(Log, mail, ("ask", lambda state: {"log": [interrupt("Go on?")]}))


BATCH = [{"log": ["a"]}, {"log": ["b"]}]
BOTH_ASKED = {"log": [["a", True], ["b", True]]}


@case("A graph that a node calls", BOTH_ASKED, inputs=EMPTY)
def one_graph_called_twice_side_by_side(world):
    inner = _mails_and_asks(world)

    async def outer(state):
        return {"log": [each["log"] for each in await inner.abatch(BATCH)]}

    return both(world, chain(Log, outer), step_nodes=["outer", "ask"])


@case("A graph that a node calls", BOTH_ASKED, inputs=EMPTY)
def one_graph_called_from_two_threads(world):
    inner = _mails_and_asks(world)

    def outer(state):
        return {"log": [each["log"] for each in inner.batch(BATCH)]}

    return both(world, chain(Log, outer), step_nodes=["outer", "ask"])


@case("A graph that a node calls", {"log": [True]}, inputs=EMPTY)
def the_events_of_a_called_graph(world):
    inner = _mails_and_asks(world)

    async def outer(state):
        return [each async for each in inner.astream_events(state)][-1]["data"]["output"]

    return both(world, chain(Log, outer), step_nodes=["outer", "ask"])


@case("`Command.PARENT`", {"log": ["static", "called", "last"]}, inputs=EMPTY)
def handing_over_to_the_parent(world):
    def leaving(name, to):
        command = Command(graph=Command.PARENT, update={"log": [name]}, goto=to)
        return chain(Log, ("leave", lambda state: command))

    called = leaving("called", "last")

    async def caller(state):
        await called.ainvoke(state)

    builder = StateGraph(Log).add_node("inner", leaving("static", "caller")).add_node(caller)
    graph = builder.add_node(*logging(world, "last")).add_edge(START, "inner").compile()
    return both(world, graph, step_nodes=["leave", "caller"], effect_nodes=["last"])


@case("A subgraph's own memory", {"log": [0, 0]}, {"log": [0, 0, 1, 1]}, inputs=EMPTY * 2)
def subgraphs_that_remember(world):
    class Counted(Log):
        seen: Annotated[list, add_messages]

    class Nothing(TypedDict):
        unused: str

    def remembering():
        def see(state: Counted):
            return {"seen": [("ai", "seen")], "log": Overwrite([len(state["seen"])])}

        return chain(Counted, see, input_schema=Nothing, checkpointer=True)

    called = remembering()

    async def caller(state):
        return {"log": (await called.ainvoke({"unused": ""}))["log"]}

    return both(world, chain(Log, ("inner", remembering()), caller), step_nodes=["see", "caller"])


# ---- What is refused ----


def _refusing(graph, **options):
    return Agents(None, lambda: durable(graph, **options))


@case("Breakpoints (`interrupt_before`, `interrupt_after`)", refused="interrupt_before")
def a_breakpoint_in_a_called_graph(world):
    inner = chain(Log, logging(world, "a"), interrupt_before=["a"])
    return _refusing(chain(Log, ("outer", lambda state: inner.invoke(state))), step_nodes=["outer"])


@case("The functional API (`@entrypoint`)", refused="@entrypoint")
def an_entrypoint(world):
    return _refusing(entrypoint()(lambda given: given))


@case("A `@task` with a retry, cache or timeout policy", refused="'mail' has a retry_policy")
def a_task_with_a_policy(world):
    @task(retry_policy=AT_ONCE)
    def mail():
        world.ran("mail")

    return _refusing(chain(Log, ("a", lambda state: mail().result())), step_nodes=["a"])


@case("`RemoteGraph` as a node", refused="RemoteGraph")
def a_remote_graph(world):
    return _refusing(chain(Log, ("far", RemoteGraph("agent", client=object()))))


@case("`step_timeout`, and a `timeout` on a subgraph", refused="step_timeout")
def a_step_timeout(world):
    return _refusing(chain(Log, logging(world, "a")).copy({"step_timeout": 1}), step_nodes=["a"])


@case("`step_timeout`, and a `timeout` on a subgraph", refused="subgraph 'inner' has a timeout")
def a_timeout_on_a_subgraph(world):
    builder = StateGraph(Log).add_node("inner", chain(Log, logging(world, "a")), timeout=1)
    return _refusing(builder.add_edge(START, "inner").compile(), step_nodes=["a"])
