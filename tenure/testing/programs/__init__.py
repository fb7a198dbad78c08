"""Random asyncio programs, and a checker of how Tenure replayed them.

`generate` makes a program from a seed. `agent` runs any program that it gets as an input, and tells
a recorder what it saw and did. `answer` plays the person whom a program asks. `check` reads the
recorder's notes, and names each rule of replay that was broken.
"""

from tenure.testing.programs.checker import check
from tenure.testing.programs.generator import generate
from tenure.testing.programs.interpreter import agent, play
from tenure.testing.programs.responder import answer, is_from_a_program
from tenure.testing.programs.run import AGENT, LIMIT, content

__all__ = [
    "AGENT",
    "LIMIT",
    "agent",
    "answer",
    "check",
    "content",
    "generate",
    "is_from_a_program",
    "play",
]
