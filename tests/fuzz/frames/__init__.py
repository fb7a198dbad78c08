"""Frames: a client's, a worker's and another host's. An input's first line says whose they are."""

from contextlib import ExitStack, contextmanager

from tests.fuzz.frames import clients, hosts, workers

_SENDERS = {b"client": clients, b"worker": workers, b"host": hosts}


def seeds():
    return [name + b"\n" + data for name, sender in _SENDERS.items() for data in sender.seeds()]


@contextmanager
def fuzzing():
    def feed(data):
        name, _, frames = data.partition(b"\n")
        feeds.get(name, feeds[b"client"])(frames)

    with ExitStack() as stack:
        feeds = {name: stack.enter_context(each.fuzzing()) for name, each in _SENDERS.items()}
        yield feed
