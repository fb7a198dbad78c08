"""The tree and the threads that architecture.md shows are those of a running host."""

import re
import threading
from fnmatch import fnmatch

import tenure
from tenure.supervision.supervisor import walk
from tests.docs.generated import DOCS
from tests.support.sessions import output_of

PAGE = (DOCS / "explanation/architecture.md").read_text()
NEED_MORE_THAN_SETTINGS = ("/ray", "/transports/stdio", "/extensions", "/extensions/*")
NEED_MORE_THAN_SETTINGS += ("/workers", "/workers/*", "/workers/*.*", "/workers/quarantine")


def tree_shown():
    """Each path, with `*` for a name that varies, and its strategy if it is a supervisor."""
    [diagram] = re.findall(r"```text\n(/ .*?)```", PAGE, re.DOTALL)
    shown, names = {}, []
    for indent, name, text in re.findall(r"^([ │├└─]*)(\S+) +(.*)$", diagram, re.MULTILINE):
        names[len(indent) // 3 :] = [re.sub("<.*?>", "*", name.strip("/"))]
        strategy = re.match(r"\w+_for_\w+", text)
        shown["/".join(names) or "/"] = strategy and strategy[0]
    return shown


async def test_a_host_with_everything_on_has_the_tree_and_the_threads_shown(home, postgres_url):
    settings = {"store": postgres_url, "listen": "127.0.0.1:0", "socket": "s", "retention": 3600}
    secret = "in-no-other-test"  # It stays masked in this process's errors and logs.
    settings |= {"notify_url": "http://127.0.0.1:1/never-called", "notify_secret": secret}
    before = set(threading.enumerate())
    async with tenure.open(lambda turn: turn.text, home=home, **settings) as runtime:
        await output_of(runtime.session("s"))
        nodes = list(walk(await runtime.tree()))
        names = [each.name for each in set(threading.enumerate()) - before]
    threads = {re.sub(r"\d+", "N", name) for name in names if name.startswith("tenure-")}
    shown = [each for each in tree_shown().items() if each[0] not in NEED_MORE_THAN_SETTINGS]
    for node, (path, strategy) in zip(nodes, shown, strict=True):
        assert fnmatch(node.path, path) and node.strategy == strategy, (node.path, path)
    assert {"tenure-dispatcher", "tenure-writer", "tenure-agent"} <= threads
    assert threads <= set(re.findall(r"`(tenure-[\w-]+)`", PAGE))
