"""What runs in a worker: the app and a `Runner`, for the host at the other end of one socket."""

from __future__ import annotations

import asyncio
import atexit
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import chain
from pkgutil import resolve_name
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import psutil

from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.threads import ThreadPool
from tenure.host.agent_names import aliases_for
from tenure.host.app_version import app_version_of, without_cached_bytecode
from tenure.host.apps import IMPORTING, App, load_app, open_app
from tenure.host.assembly import open_tracer
from tenure.host.gc_tuning import tune_gc
from tenure.host.settings import Settings
from tenure.host.system import nested
from tenure.host.tools import Tools
from tenure.kernel.errors import CannotStart, TenureError
from tenure.kernel.transaction import AttemptSpec
from tenure.observability.probes import feature_off
from tenure.supervision.tree import SupervisionTree
from tenure.turn.port import Observe
from tenure.turn.runner import Runner
from tenure.workers.link import Link
from tenure.workers.process import DUMP_SIGNAL
from tenure.workers.serving import HostProxy
from tenure.workers.store import RemoteStore
from tenure.workers.tool_calls import BRANCH

if TYPE_CHECKING:
    from tenure.observability.tracing import Tracer


def main(descriptor: int, dump: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    os.set_inheritable(dump, False)
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL, dump)
    link = Link(socket.socket(fileno=descriptor), on_queued=lambda: None)
    frames = chain.from_iterable(link.batches())
    if (initialize := next(frames, None)) is None:
        _exit(1)
    launch = initialize.params
    _relay_logs(link)
    signal.signal(signal.SIGHUP, lambda *_: None)  # It means a reload, which is the host's to do.
    os.register_at_fork(after_in_child=_restore_signals)
    os.chdir(launch["folder"])
    sys.path[:] = launch["path"]
    settings = msgspec.convert(launch["settings"], Settings, dec_hook=lambda kind, text: kind(text))
    try:
        os.environ[IMPORTING] = "1"
        app = load_app(launch["app"])
        os.environ.pop(IMPORTING, None)
        # `asyncio.run` would wait at the end for whatever the app has left running.
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        with without_cached_bytecode():
            loop.run_until_complete(_serve(app, settings, link, initialize, frames))
    except BaseException as error:
        refusal = CannotStart(f"The app raised {error!r}.", "The host's stderr has the traceback.")
        if not isinstance(error, TenureError):
            traceback.print_exc()
        link.answer(initialize.id, None, error if isinstance(error, TenureError) else refusal)
        link.flush()
        _exit(1)
    link.flush()
    _exit(0)


def _restore_signals() -> None:
    """For a fork of the worker, which `multiprocessing` must be able to terminate by itself."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


async def _serve(
    app: App, settings: Settings, link: Link, initialize: Any, frames: Iterator[Any]
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    async with AsyncExitStack() as closers:
        resources = closers.enter_context(ExitStack())
        agents = await closers.enter_async_context(open_app(app))
        version = settings.app_version or app_version_of(agents)

        host, tools = HostProxy(link), Tools(settings)
        threading.Thread(target=_read, args=(host, frames), name="tenure-link", daemon=True).start()
        await tools.start(_tree(host, link, resources), sweep=True, store=RemoteStore(link))
        closers.push_async_callback(tools.stop)
        agents |= tools.agents if initialize.params["tool_calls"] else {}
        if settings.probe_smoke:
            from tenure.observability import smoke

            agents[smoke.AGENT] = smoke.agent
        aliases = aliases_for(agents, settings)
        agents |= {old: agents[new] for old, new in aliases.items()}

        wrappers = [_observer(host, open_tracer(settings, resources), initialize.params["gated"])]
        if name := initialize.params["observer"]:
            wrappers.append(resolve_name(name)(settings).around_code)
        runner = Runner(
            host,
            agents,
            ThreadPool("tenure-agent", None),
            Random(),
            time.monotonic,
            settings.cancel_timeout,
            settings.max_active,
            nested([each for each in wrappers if each]),
            toolbox=tools.toolbox,
            app_version=version,
        )
        closers.push_async_callback(runner.close)
        host.methods["worker.stop"] = lambda: loop.call_soon_threadsafe(stopping.set)
        loop.add_signal_handler(signal.SIGTERM, link.send, "worker.leave", {})
        tune_gc()
        memory = psutil.Process().memory_info().rss
        loaded = {"version": version, "agents": list(agents), "aliases": aliases, "memory": memory}
        link.answer(initialize.id, loaded | {"typed_agents": list(runner.typed_agents)})
        host.serve(runner)
        await stopping.wait()


def _tree(host: HostProxy, link: Link, resources: ExitStack) -> SupervisionTree:
    """The tree that this worker's tool calls are in. The host shows them in its own."""
    scheduler = resources.enter_context(closing(Dispatcher()))
    tree = SupervisionTree(scheduler, Random(), lambda name, cause: None, lambda cause: None)
    scheduler.soon(tree.start, [])
    reported: dict[str, Any] = {}

    def report() -> None:
        nonlocal reported
        nodes = (node for branch in tree.describe().children for node in branch.children)
        if (calls := {node.path.split("/", 2)[2]: node.detail for node in nodes}) != reported:
            link.send("tools.running", {"calls": (reported := calls)})

    host.on_tick = lambda: scheduler.soon(report)
    host.methods["tools.cancel"] = lambda name: scheduler.soon(tree.remove, BRANCH, name)
    return tree


def _observer(host: HostProxy, tracer: Tracer | None, gated: bool) -> Observe | None:
    """Traces the user's code, and refuses a call while the host says that its feature is off."""
    off: dict[str, str] = {}

    def turn_off(features: dict[str, str]) -> None:
        nonlocal off
        off = features

    @contextmanager
    def observe(kind: str, name: str, spec: AttemptSpec) -> Iterator[None]:
        with tracer.observe(kind, name, spec) if tracer else nullcontext():
            if capability := off.get(feature := f"{kind}:{name}"):
                raise feature_off(feature, capability)
            yield

    host.methods["features.off"], host.on_start = turn_off, tracer.adopt if tracer else None
    return observe if tracer or gated else None


def _read(host: HostProxy, frames: Iterator[Any]) -> None:
    """A worker that has lost its host ends at once, since no result of its can be recorded."""
    try:
        for frame in frames:
            host.take(frame)
    except Exception:
        traceback.print_exc()
    with suppress(OSError):
        os.killpg(os.getpid(), signal.SIGKILL)  # Only a group that it leads.
    os._exit(1)


def _relay_logs(link: Link) -> None:
    """Tenure's lines go to the host's logger, which chooses among them and writes them."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            link.send("log", {"level": record.levelno, "line": record.getMessage()})

    logger = logging.getLogger("tenure")
    logger.addHandler(Relay())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _exit(status: int) -> NoReturn:
    """Runs what libraries have registered, such as the export of their traces, and no join."""
    with suppress(Exception):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    descriptors, sys.argv[1:] = sys.argv[1:], []
    main(*map(int, descriptors))
