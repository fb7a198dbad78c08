"""The door: what callers send is checked here, and made into data that can always be read back."""

from __future__ import annotations

from tenure.kernel import commands as c
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.results import Policy
from tenure.values import checks
from tenure.values.data import to_data

METADATA_BYTES_MAX = 64 * 1024
REASON_BYTES_MAX = 16 * 1024

_POLICIES = {policy.value: policy.value for policy in Policy}
_PLAIN = c.Create()


def checked(command: c.CallerCommand) -> c.CallerCommand:
    match command:
        case c.Send():
            return _send(command)
        case c.Create():
            return _create(command)
        case c.Withdraw(input_id):
            return c.Withdraw(checks.name(input_id, "input_id"))
        case c.TopUp(amounts):
            return c.TopUp(checks.amounts(amounts, "A top-up") or {})
        case c.Answer(id, approved, reason, arguments):
            edited = to_data(arguments, "The arguments")
            return c.Answer(checks.name(id, "The id"), bool(approved), _reason(reason), edited)
        case c.Resolve(id, verdict, result, reason):
            _one_of(verdict, ("done", "retry", "fail"), "verdict")
            if result is not None and verdict != "done":
                raise InvalidArgument("Only 'done' takes a result.", "Leave the result out.")
            data = to_data(result, "The result", "typed")
            return c.Resolve(checks.name(id, "The id"), verdict, data, _reason(reason))
    return command


def _send(send: c.Send) -> c.Send:
    policy = send.policy
    if policy is not None and policy != "steer":
        _one_of(policy, tuple(_POLICIES), "policy")
        policy = _POLICIES[policy]
    return c.Send(
        to_data(send.content, "The content"),
        checks.optional_name(send.input_id, "input_id"),
        policy,
        checks.optional_name(send.coalesce_key, "coalesce_key"),
        checks.amount(send.delay, "delay"),
        checks.amounts(send.budget, "A budget"),
        _PLAIN if send.create == _PLAIN else _create(send.create),
    )


def _create(create: c.Create) -> c.Create:
    return c.Create(
        checks.optional_name(create.agent, "An agent's name"),
        to_data(create.metadata, "The metadata", limit=METADATA_BYTES_MAX),
        checks.amounts(create.budget, "A budget"),
    )


def _reason(reason: str | None) -> str | None:
    if reason is None:
        return None
    return str(to_data(str(reason), "The reason", limit=REASON_BYTES_MAX))


def _one_of(value: object, choices: tuple[str, ...], what: str) -> None:
    if value not in choices:
        raise InvalidArgument(
            f"There is no {what} {value!r:.80}.", f"Use one of: {', '.join(choices)}."
        )
