"""The dialogs of `tenure top`. Each is bound to what it shows, however the table moves behind."""

from __future__ import annotations

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from tenure.api.runtime import Runtime
from tenure.cli.answers import answer, choices
from tenure.cli.describe import question_lines
from tenure.cli.output import plain
from tenure.kernel.errors import TenureError
from tenure.kernel.results import Pending


class _Dialog(ModalScreen[bool]):
    """Ends with whether the person went ahead. No button has the focus, so Enter does no harm."""

    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    _Dialog { align: center middle; }
    _Dialog > VerticalGroup {
        width: 100; max-width: 96%; padding: 1 2; border: round $primary; background: $surface;
    }
    _Dialog VerticalScroll { height: auto; max-height: 50vh; }
    _Dialog HorizontalGroup, _Dialog #choices { margin-top: 1; }
    _Dialog Button { margin-right: 2; }
    _Dialog #refusal { color: $text-error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss(False)", "Back")]


class Confirm(_Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("y", "dismiss(True)", "Yes"),
        ("n", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with VerticalGroup():
            yield Static(Text(plain(self._question)))
            with HorizontalGroup():
                yield Button("y: Yes", "error", action="screen.dismiss(True)", compact=True)
                yield Button("n: No", action="screen.dismiss(False)", compact=True)


class Question(_Dialog):
    AUTO_FOCUS = "Input"

    def __init__(self, runtime: Runtime, item: Pending) -> None:
        super().__init__()
        self._runtime, self._item = runtime, item

    def compose(self) -> ComposeResult:
        with VerticalGroup():
            yield VerticalScroll(Static(Text("\n").join(question_lines(self._item))))
            yield Static(choices(self._item), id="choices")
            yield Input(placeholder="Enter sends it, and Esc goes back.")
            yield Static(id="refusal")

    async def on_input_submitted(self, typed: Input.Submitted) -> None:
        try:
            await answer(self._runtime, self._item, typed.value)
        except TenureError as error:
            self.query_one("#refusal", Static).update(Text(plain(str(error))))
            typed.input.select_all()
        else:
            self.dismiss(True)
