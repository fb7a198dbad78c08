"""Random asyncio programs, and a judge that checks from outside how Tenure replayed them.

`generate` makes a program from a seed. `agent` runs any program that it gets as an input, and tells
a witness what it saw and did. `answer` plays the person whom a program asks. `judge` reads the
witness's notes, and names each rule of replay that was broken.
"""

from tenure.testing.programs.generator import generate
from tenure.testing.programs.interpreter import agent, play
from tenure.testing.programs.judge import Fault, judge
from tenure.testing.programs.person import answer, is_from_a_program
from tenure.testing.programs.run import AGENT, content
from tenure.testing.programs.text import show
from tenure.testing.programs.tree import Node, simplifications

__all__ = [
    "AGENT",
    "Fault",
    "Node",
    "agent",
    "answer",
    "content",
    "generate",
    "is_from_a_program",
    "judge",
    "play",
    "show",
    "simplifications",
]
