import subprocess
import sys

import pytest

from tests.conftest import ROOT

PRINTS = {
    "typed": [
        "rejected: The content does not fit (quantity: Input should be greater than 0).",
        "2 of kettle cost $84.00.",
    ],
    "limits": [
        *(f"Asking about {each}." for each in ("ants", "bees", "a fire", "cats", "dogs", "eels")),
        "2 calls are running, and 4 are waiting.",
    ],
    "reminders": ["Reminder: drink water", "Reminder: stretch"],
    "schedules": ["Report: today's sales", "sales: succeeded"],
    "notifications": ["Session order-7 waits for the approval of refund.", "Refunded."],
    "checkout": ["Where shall we send it?", "Thank you for 28.00. It is on its way."],
    "forks": ["Lyon", "Lyon, Turin", "Lyon, Geneva"],
    "webhooks": ["Shipping order 7.", "Delivery 1: 200", "Delivery 2: 200"],
    "sub_agents": [
        "A top-up: it is paused (budget spent: usd).",
        "['A page on owls.', 'A page on otters.']",
        "Left: {'usd': 0.8}",
    ],
}


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_prints_what_it_promises(name):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / f"{name}.py"], text=True)
    assert sorted(printed.splitlines()) == sorted(PRINTS[name])
