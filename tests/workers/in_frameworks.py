"""One refund agent in each framework, whose model is at `MODEL_URL`."""

import os

from tests.integrations.frameworks import FRAMEWORKS
from tests.support.world import World


def refund(order: str) -> str:
    """Refunds an order."""
    return World(os.getcwd()).write(order)


AGENTS = {make.__name__: make(os.environ["MODEL_URL"], [refund], ["refund"]) for make in FRAMEWORKS}
