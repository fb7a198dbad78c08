"""When a cron expression is next due. cronsim follows Debian's rules for daylight saving."""

from __future__ import annotations

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from tenure.kernel.errors import InvalidArgument

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = (
    'Give the minute, hour, day of month, month and day of week, as in "0 9 * * MON-FRI". '
    'A range cannot wrap around, so write the weekend as "SAT,SUN".'
)


def zone(name: str) -> ZoneInfo:
    """The zone of this IANA name. `localtime` is refused, since it differs from host to host."""
    try:
        if name != "localtime":
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise InvalidArgument(
        f"There is no time zone {name!r:.80}.", 'Use an IANA name, such as "Europe/Paris" or "UTC".'
    )


def next_time(expression: str, tz: str, after: float) -> float:
    """The first time later than `after` that the expression names, in seconds since 1970."""
    fields = _NICKNAMES.get(expression.strip().lower(), expression)
    start, problem = datetime.fromtimestamp(after, zone(tz)), "it must have five fields"
    if len(fields.split()) == 5:  # With a sixth, cronsim leaves Debian's rules.
        try:
            # In the second pass of a repeated hour, cronsim offers the times of the first.
            times = (each.timestamp() for each in CronSim(fields, start))
            return next(time for time in times if time > after)
        except StopIteration:
            problem = "it names no time that will come"
        except CronSimError as error:
            problem = str(error).lower()
        except (AssertionError, TypeError):  # cronsim trips over a step after `L` or `#`.
            problem = "bad day-of-week"
    raise InvalidArgument(f"The cron expression {expression!r:.80} is not valid: {problem}.", _FORM)
