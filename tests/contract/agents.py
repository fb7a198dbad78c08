"""The app that every profile serves: each agent that a test module of this suite declares."""

import importlib
from pathlib import Path

from tests.contract.cast import DECLARED

for module in sorted(Path(__file__).parent.glob("test_*.py")):
    importlib.import_module(f"tests.contract.{module.stem}")

AGENTS = DECLARED
