"""The features of a graph that is built by hand."""

import asyncio
import operator
import threading
from dataclasses import dataclass, field
from datetime import date
from itertools import count
from typing import Annotated, Any, Generic, TypedDict, TypeVar

from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel, Topic, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.errors import NodeError
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import add_messages, push_message
from langgraph.managed import RemainingSteps
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from tests.integrations.with_langgraph.kit import both, chain, model, registry

CASES, case = registry()

T = TypeVar("T")
EMPTY = [{"log": []}]
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)


class Log(TypedDict):
    log: Annotated[list, operator.add]


class Row(BaseModel):
    day: date


class Page(BaseModel, Generic[T]):
    first: T


def logging(world, name):
    def node(state):
        world.ran(name)
        return {"log": [name]}

    return name, node


@case("Nodes, edges and reducers", {"log": [*"abc"]}, {"log": [*"abcabc"]}, inputs=EMPTY * 2)
def parallel_and_deferred_nodes(world):
    builder = StateGraph(Log).add_node(*logging(world, "a")).add_node(*logging(world, "b"))
    builder.add_node(*logging(world, "c"), defer=True).add_edge(["a", "b"], "c")
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile()
    return both(world, graph, step_nodes=["a", "c"], effect_nodes=["b"])


@case("Conditional edges", {"log": ["heads"]}, {"log": ["heads", "tails"]}, inputs=EMPTY * 2)
def an_edge_that_varies(world):
    tosses, chat = iter(["heads", "tails"]), model(world)

    async def toss(state):
        await chat.ainvoke("Which?")
        return next(tosses)

    builder = StateGraph(Log).add_node(*logging(world, "heads")).add_node(*logging(world, "tails"))
    graph = builder.add_conditional_edges(START, toss).compile()
    return both(world, graph, effect_nodes=["heads", "tails"])


@case("`Send`, `Command` and `Overwrite`", {"log": [3]}, inputs=EMPTY)
def map_and_reduce(world):
    def plan(state):
        return Command(update={"log": [0]}, goto=[Send("work", 1), Send("work", 2)])

    def work(number):
        world.ran("work", number)
        return Command(update={"log": [number]}, goto="total")

    def total(state):
        return {"log": Overwrite([sum(state["log"])])}

    builder = StateGraph(Log).add_node(plan).add_node(work).add_node(total)
    graph = builder.add_edge(START, "plan").compile()
    return both(world, graph, step_nodes=["plan", "total"], effect_nodes=["work"])


@case("Typed state", {"page": None, "seen": "Page[Row] 2030 b'\\xff' {1}"}, inputs=[{"seen": ""}])
def a_generic_model_in_a_model(world):
    class State(BaseModel):
        page: Any = None
        seen: str

    def fetch(state):
        return {"page": (Page[Row](first=Row(day=date(2030, 1, 2))), b"\xff", {1})}

    def read(state):
        page, data, numbers = state.page
        seen = f"{type(page).__name__} {page.first.day.year} {data} {numbers}"
        return State(page=None, seen=seen)

    return both(world, chain(State, fetch, read), step_nodes=["fetch", "read"])


@case("Typed state", [1, 2], [1, 2, 1, 2], inputs=[[1], [1]])
def a_state_that_is_one_value(world):
    graph = chain(Annotated[list, operator.add], ("add", lambda state: [2]))
    return both(world, graph, step_nodes=["add"])


@case("Input, output and private schemas", {"answer": "no"}, inputs=[{"question": "?"}])
def private_channels(world):
    class Input(TypedDict):
        question: str

    class Output(TypedDict):
        answer: str

    class State(Input, Output):
        messages: Annotated[list, add_messages]
        score: str

    def judge(state):
        return {"answer": "no", "score": "fraud", "messages": [("ai", "Looks bad.")]}

    graph = chain(State, judge, input_schema=Input, output_schema=Output)
    return both(world, graph, step_nodes=["judge"])


@case("Changes in place", "Dear Ann ['noted']", "Dear Ann ['noted', 'noted']", inputs=["a", "b"])
def appending_in_place(world):
    class State(MessagesState):
        notes: Annotated[list, lambda old, new: new]

    def draft(state):
        state["messages"].append(AIMessage("Dear Ann"))
        return state

    def note(state):
        state["notes"].append("noted")

    def send(state):
        world.ran("send", [each.content for each in state["messages"]])
        text = f"{state['messages'][-1].text} {state['notes']}"
        return {"messages": [("ai", text)], "notes": state["notes"]}

    graph = chain(State, draft, note, send)
    return both(world, graph, step_nodes=["draft", "note"], effect_nodes=["send"])


@case("Message ids and `RemoveMessage`", "go pushed")
def removing_a_message_that_had_no_id(world):
    def draft(state):
        push_message(AIMessage("pushed", id="p"))
        return {"messages": [{"role": "assistant", "content": "draft"}, ("ai", "draft")]}

    def tidy(state):
        return {"messages": [RemoveMessage(m.id) for m in state["messages"] if m.text == "draft"]}

    def tell(state):
        return {"messages": [("ai", " ".join(each.text for each in state["messages"]))]}

    graph = chain(MessagesState, draft, tidy, tell)
    return both(world, graph, step_nodes=["draft", "tidy", "tell"])


@case("Messages as dicts", "a", "a a b", inputs=["a", "b"])
def dict_messages(world):
    class State(TypedDict):
        messages: Annotated[list[dict], operator.add]

    def echo(state):
        text = " ".join(each["content"] for each in state["messages"])
        return {"messages": [{"role": "assistant", "content": text}]}

    def say(text):
        return {"role": "user", "content": text}

    return both(world, chain(State, echo), say=say, step_nodes=["echo"])


@case("Channels and managed values", "1 [] [] True", "3 [1] [2] True", inputs=["a", "b"])
def other_channels(world):
    class State(TypedDict):
        messages: Annotated[list, TranscriptChannel]
        delta: Annotated[list, DeltaChannel(lambda old, writes: sum(writes, old))]
        topic: Annotated[list, Topic(int, accumulate=True)]
        left: RemainingSteps

    def tell(state):
        seen = len(state["messages"]), state["delta"], state.get("topic", []), state["left"] > 0
        return {"messages": [("ai", " ".join(map(str, seen)))], "delta": [1], "topic": 2}

    return both(world, chain(State, tell), step_nodes=["tell"])


@case("`UntrackedValue`", "False")
def an_untracked_lock(world):
    class State(MessagesState):
        lock: Annotated[Any, UntrackedValue]

    def use(state):
        return {"messages": [("ai", str(state["lock"].locked()))]}

    graph = chain(State, ("open", lambda state: {"lock": threading.Lock()}), use)
    return both(world, graph, step_nodes=["open", "use"])


@case("Runtime context", {"log": [[500, 5]]}, inputs=EMPTY)
def a_context_that_nodes_change(world):
    @dataclass
    class Context:
        amounts: list = field(default_factory=list)
        lock: Any = field(default_factory=threading.Lock)

    def adding(amount):
        return lambda state, runtime: runtime.context.amounts.append(amount)

    def tell(state, runtime: Runtime[Context]):
        return {"log": [runtime.context.amounts]}

    graph = chain(Log, ("a", adding(500)), ("b", adding(5)), tell, context_schema=Context)
    return both(world, graph, context=Context, step_nodes=["a", "tell"], effect_nodes=["b"])


@case("Store", {"log": [0]}, {"log": [0, 1]}, inputs=EMPTY * 2)
def a_store(world):
    async def remember(state, runtime: Runtime):
        known = len(await runtime.store.asearch(("ann",)))
        await runtime.store.aput(("ann",), str(known), {})
        runtime.stream_writer("Stored.")
        return {"log": [known]}

    return both(world, chain(Log, remember, store=InMemoryStore()), effect_nodes=["remember"])


@case("`CachePolicy`", {"log": ["slow"]}, {"log": ["slow", "slow"]}, inputs=EMPTY * 2)
def a_cached_node(world):
    policy = CachePolicy(key_func=lambda state: "same")
    builder = StateGraph(Log).add_node(*logging(world, "slow"), cache_policy=policy)
    graph = builder.add_edge(START, "slow").compile(cache=InMemoryCache())
    return both(world, graph, effect_nodes=["slow"])


@case("`RetryPolicy` and error handlers", {"log": ["down 2"]}, inputs=EMPTY)
def retries_and_then_a_handler(world):
    tries = count()

    def fetch(state):
        world.ran("fetch")
        raise ConnectionError(f"down {next(tries)}")

    def mend(state, error: NodeError):
        return Command(update={"log": [str(error.error)]}, goto=END)

    builder = StateGraph(Log).add_node(fetch, retry_policy=AT_ONCE, error_handler=mend)
    graph = builder.add_edge(START, "fetch").compile()
    return both(world, graph, step_nodes=["fetch", "__error_handler__fetch"])


@case("A node's `timeout`", {"raised": "NodeTimeoutError"}, inputs=EMPTY, fails=True)
def a_node_that_takes_too_long(world):
    async def hang(state):
        await asyncio.Event().wait()

    graph = StateGraph(Log).add_node(hang, timeout=0.01).add_edge(START, "hang").compile()
    return both(world, graph, step_nodes=["hang"])


@case("A node's `timeout`", {"raised": "NodeTimeoutError"}, inputs=EMPTY, fails=True)
def a_send_that_takes_too_long(world):
    async def hang(state):
        await asyncio.Event().wait()

    builder = StateGraph(Log).add_node(hang, timeout=600)
    builder.add_conditional_edges(START, lambda state: Send("hang", state, timeout=0.01))
    return both(world, builder.compile(), step_nodes=["hang"])


@case("A node's `timeout`", {"log": [1]}, inputs=EMPTY)
def a_sends_timeout_replaces_its_nodes(world):
    async def work(number):
        await asyncio.sleep(0.05)
        return {"log": [number]}

    def fan_out(state):
        return Command(goto=Send("work", 1, timeout=600))

    builder = StateGraph(Log).add_node(fan_out).add_node(work, timeout=0.02)
    return both(world, builder.add_edge(START, "fan_out").compile(), step_nodes=["fan_out", "work"])


@case("`recursion_limit`", {"raised": "GraphRecursionError"}, inputs=EMPTY, fails=True)
def an_endless_loop(world):
    builder = StateGraph(Log).add_node(*logging(world, "again")).add_edge("again", "again")
    graph = builder.add_edge(START, "again").compile()
    return both(world, graph, step_nodes=["again"], config={"recursion_limit": 3})


def _by_question(name, preview):
    return {"How much?": {"amount": 5}, "Sure?": False}.get(preview, True)


@case("`interrupt()`", {"log": [{"amount": 5}, False, True]}, inputs=EMPTY, answers=_by_question)
def questions_in_a_row_and_side_by_side(world):
    def a(state):
        world.ran("a")
        return {"log": [interrupt("How much?"), interrupt("Sure?")]}

    async def b(state):
        return {"log": [interrupt("Now?")]}

    builder = StateGraph(Log).add_node(a).add_node(b).add_edge(START, "a").add_edge(START, "b")
    return both(world, builder.compile(), step_nodes=["b"], effect_nodes=["a"])


@case(
    "`interrupt(response_schema=)`",
    {"log": [2030]},
    inputs=EMPTY,
    answers={"interrupt": {"day": "2030-01-02"}},
)
def a_typed_question(world):
    def ask(state):
        return {"log": [interrupt("When?", response_schema=Row).day.year]}

    return both(world, chain(Log, ask), step_nodes=["ask"])


@case("`@task` in a node", {"log": ["a", "b", True]}, inputs=EMPTY)
def tasks_before_a_question(world):
    @task
    def mail(to):
        world.ran("mail", to)
        return to

    def first(state):
        return {"log": [mail("a").result()]}

    async def second(state):
        return {"log": [await mail("b"), interrupt("Go on?")]}

    return both(world, chain(Log, first, second), step_nodes=["first", "second"])
