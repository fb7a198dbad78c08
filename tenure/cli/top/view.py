"""The screens of `tenure top`: a table of sessions or actors, one session, and the dialogs."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widgets import Button, DataTable, Footer, Input, Static

from tenure.api.runtime import Runtime
from tenure.cli.answers import answer, choices
from tenure.cli.describe import STYLES, clip, duration, question_lines
from tenure.cli.diagnostics.tree import HEADINGS, filter_tree, matches, tree_rows
from tenure.cli.output import plain
from tenure.cli.sessions.report import load_report
from tenure.cli.top.listing import ORDERS, STORED_MAX, Listing, SessionRow, load_listing, session_at
from tenure.kernel.errors import TenureError
from tenure.kernel.results import Pending

ROWS_MAX = 200

_REFRESH = 1.0
_BACKOFF_FACTOR = 10
"""A large tree takes its host a while, so the view then asks for it less often."""
_COLUMNS = ("SESSION", "STATE", "TIME", "QUEUE", "RESTARTS", "WAITING FOR")

_Rows = list[tuple[str | None, list[Text]]]


class _Dialog(ModalScreen[bool]):
    """A modal that returns whether the person went ahead. No button has focus, so Enter is safe."""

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


class _ConfirmDialog(_Dialog):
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


class _AnswerDialog(_Dialog):
    """Answers the question that it shows, even if the table moves behind it."""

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


class _ActionScreen(Screen[None]):
    """A screen whose keys act on one session or actor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("a", "answer", "Answer"),
        ("i", "interrupt", "Interrupt"),
        ("k", "kill", "Kill"),
    ]

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.stale = asyncio.Event()

    def target(self) -> tuple[str | None, str | None]:
        """A session's id and an actor's path, as far as there are any."""
        raise NotImplementedError

    async def reload(self) -> None:
        raise NotImplementedError

    @work
    async def keep_reloading(self) -> None:
        while True:
            self.stale.clear()
            began = time.monotonic()
            await self.reload()
            pause = max(_REFRESH, _BACKOFF_FACTOR * min(1.0, time.monotonic() - began))
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stale.wait(), pause)

    def action_answer(self) -> None:
        if id := self.target()[0]:
            self.run_worker(self._attempt(self._answer(id)))

    def action_interrupt(self) -> None:
        if id := self.target()[0]:
            self.run_worker(self._attempt(self._interrupt(id)))

    def action_kill(self) -> None:
        if path := self.target()[1]:
            self.run_worker(self._attempt(self._kill(path)))
        else:
            self.notify("It is not in memory, so it has no actor to kill.")

    async def _attempt(self, action: Awaitable[str | None]) -> None:
        try:
            if said := await action:
                self.notify(plain(said), markup=False)
        except TenureError as error:
            self.notify(plain(str(error)), severity="error", markup=False)
        self.stale.set()

    async def _answer(self, id: str) -> str | None:
        questions = (await load_report(self.runtime, id, last=0)).pending
        if not questions:
            return f"Session {id!r} has no open question."
        item = questions[0]
        answered = await self.app.push_screen_wait(_AnswerDialog(self.runtime, item))
        return f"Answered {item.name!r}." if answered else None

    async def _interrupt(self, id: str) -> str | None:
        if not await self.app.push_screen_wait(
            _ConfirmDialog(f"Cancel the turn of session {id!r}?")
        ):
            return None
        return "Interrupted." if await self.runtime.session(id).interrupt() else "It had no turn."

    async def _kill(self, path: str) -> str | None:
        if not await self.app.push_screen_wait(_ConfirmDialog(f"Kill and restart {path}?")):
            return None
        await self.runtime.kill(path)
        return f"Killed {path}."


class _Detail(_ActionScreen):
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss", "Back")]

    def __init__(self, runtime: Runtime, id: str, overview: _Overview) -> None:
        super().__init__(runtime)
        self._session_id, self._overview = id, overview
        self._report = Static(id="report")  # An answer may come while the screen is taken down.

    def compose(self) -> ComposeResult:
        yield VerticalScroll(self._report)
        yield Footer()

    def on_mount(self) -> None:
        self.keep_reloading()

    def target(self) -> tuple[str | None, str | None]:
        return self._session_id, self._overview.path_of(self._session_id)

    async def reload(self) -> None:
        try:
            text = Text("\n").join((await load_report(self.runtime, self._session_id)).lines(None))
        except TenureError as error:
            text = Text(plain(str(error)), "red")
        self._report.update(text)


class _Overview(_ActionScreen):
    AUTO_FOCUS = "DataTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,o", "open", "Open", key_display="⏎"),
        ("s", "sort", "Sort"),
        ("t", "tree", "Tree"),
        ("slash", "filter", "Filter"),
        Binding("escape", "clear_filter", show=False),
    ]

    def __init__(self, runtime: Runtime, order: str) -> None:
        super().__init__(runtime)
        self._order, self._as_tree, self._listing = order, False, Listing()
        self._keys: list[str | None] = []
        self._summary, self._banner = Static(id="summary"), Static(id="trouble")
        self._table = DataTable[Text](cursor_type="row")
        self._filter = Input(placeholder="Part of an id or a state", compact=True)

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._banner
        yield self._table
        yield self._filter
        yield Footer()

    def on_mount(self) -> None:
        self._filter.display = False
        self.keep_reloading()

    def target(self) -> tuple[str | None, str | None]:
        key = self._selected()
        if key is None:
            return None, None
        return (session_at(self.runtime, key), key) if self._as_tree else (key, self.path_of(key))

    def path_of(self, id: str) -> str | None:
        entry = self._listing.entries.get(id)
        return entry.path if entry else None

    async def reload(self) -> None:
        found = await load_listing(self.runtime)
        if self._listing.root and not found.root:  # The last that was seen is better than nothing.
            found = replace(self._listing, problem=found.problem)
        self._listing = found
        self._draw()

    def action_open(self) -> None:
        if id := self.target()[0]:
            self.app.push_screen(_Detail(self.runtime, id, self))

    def on_data_table_row_selected(self) -> None:
        self.action_open()

    def action_sort(self) -> None:
        orders = list(ORDERS)
        self._order = orders[(orders.index(self._order) + 1) % len(orders)]
        self._draw(from_top=True)

    def action_tree(self) -> None:
        self._as_tree = not self._as_tree
        self._draw(from_top=True)

    def action_filter(self) -> None:
        self._filter.display = True
        self._filter.focus()

    def action_clear_filter(self) -> None:
        self._filter.value, self._filter.display = "", False
        self._table.focus()

    def on_input_changed(self) -> None:
        self._draw(from_top=True)

    def on_input_submitted(self) -> None:
        self._table.focus()

    def _selected(self) -> str | None:
        return self._keys[self._table.cursor_row] if self._keys else None

    def _draw(self, *, from_top: bool = False) -> None:
        """Redraws the table. The cursor stays with its session as the rows change places."""
        table, selected = self._table, None if from_top else self._selected()
        row, (left, down) = (0, (0, 0)) if from_top else (table.cursor_row, table.scroll_offset)
        rows = self._actor_rows() if self._as_tree else self._session_rows()
        self._keys = [key for key, _ in rows]
        with self.app.batch_update():
            table.clear(columns=True)
            for at, heading in enumerate(HEADINGS if self._as_tree else _COLUMNS):
                sorted_by = heading.lower() == self._order and not self._as_tree
                label = Text(f"{heading} ▼" if sorted_by else heading)
                # The table would measure its columns only after it had drawn them too narrow.
                cells = [label, *(cell for _, cells in rows for cell in cells[at : at + 1])]
                table.add_column(label, width=max(cell.cell_len for cell in cells))
            table.add_rows(cells for _, cells in rows)
            row = self._keys.index(selected) if selected and selected in self._keys else row
            table.scroll_to(left, down, animate=False, immediate=True)
            table.move_cursor(row=row, scroll=False)
        self._summary.update(_summary(self._listing))
        self._banner.update(Text(plain(self._listing.problem or "")))
        self._banner.display = bool(self._listing.problem)

    def _session_rows(self) -> _Rows:
        text = self._filter.value.casefold()
        entries = [
            e for e in self._listing.entries.values() if text in f"{e.id} {e.state}".casefold()
        ]
        entries.sort(
            key=lambda entry: (-ORDERS[self._order](entry), entry.state == "IDLE", entry.id)
        )
        rows: _Rows = [(entry.id, _cells(entry)) for entry in entries[:ROWS_MAX]]
        if len(entries) > ROWS_MAX:
            rows.append((None, [Text(f"… {len(entries) - ROWS_MAX:,} more", "dim")]))
        elif not entries and self._listing.root:
            rows.append((None, [Text("No match." if text else "All sessions are at rest.", "dim")]))
        return rows

    def _actor_rows(self) -> _Rows:
        root, text = self._listing.root, self._filter.value
        root = root and filter_tree(root, lambda node: matches(node, text), ROWS_MAX)
        return list(tree_rows(root)) if root else []


class Top(App[None]):
    TITLE = "tenure top"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]
    CSS = """
    #summary, #trouble, #report { padding: 0 1; }
    #summary { margin-bottom: 1; }
    #trouble { background: $error 40%; }
    DataTable { height: 1fr; scrollbar-size: 1 1; }
    """

    def __init__(self, runtime: Runtime, order: str = "time") -> None:
        super().__init__()
        self._runtime, self._order = runtime, order

    def get_default_screen(self) -> Screen[None]:
        return _Overview(self._runtime, self._order)


def _summary(found: Listing) -> Text:
    parts = [Text("tenure top", "bold")]
    if found.root:
        live = Counter(entry.state for entry in found.entries.values() if entry.path)
        asking = f"{found.questions}{'+' if found.questions == STORED_MAX else ''}"
        parts += [
            Text(f"up {duration(found.root.uptime)}"),
            Text(f"{live.total():,} in memory"),
            Text(f"{live['RUNNING']:,} running", "green" if live["RUNNING"] else ""),
            Text(f"{asking} to answer", "yellow" if found.questions else ""),
        ]
    return Text("   ").join(parts)


def _cells(entry: SessionRow) -> list[Text]:
    return [
        Text(clip(entry.id, 40)),
        Text(clip(entry.state), STYLES.get(entry.state, "")),
        Text("" if entry.seconds is None else duration(entry.seconds), justify="right"),
        Text(str(entry.queued), "" if entry.queued else "dim", justify="right"),
        Text(str(entry.restarts), "red" if entry.restarts else "dim", justify="right"),
        Text(clip(entry.waiting_for)),
    ]
