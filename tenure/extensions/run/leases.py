"""A lease is the note of a call's processes, which also keeps their files from `gc`.

Its reaper holds it, and removes it once it has seen every process end. If it is abandoned, its
processes are found by the mark in their variable `MARK`.
"""

from pathlib import Path

from tenure import logs, processes

MARK = "TENUREX_CALL"


def sweep(folder: Path) -> list[str]:
    """Kills the processes of every abandoned lease, and says what it found."""
    reports = []
    for path, note in processes.abandoned(folder):
        command = note.get("command")
        found, alive = processes.end_noted(path, MARK)
        if found:
            fate = f"{alive} could not be killed, so its files are kept" if alive else "now killed"
            reports.append(f"Orphaned processes {found} of {command}: {fate}.")
            logs.warning("tool.orphan.detected", command=command, pids=found, alive=alive)
    return reports
