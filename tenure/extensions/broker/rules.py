"""The local authorization rules, as one pure function. Whatever they do not allow is denied."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tenure.extensions import POLICY
from tenure.extensions.broker.grants import GrantStatus
from tenure.extensions.broker.logins import Login, login_required
from tenure.extensions.broker.policy import AccessPolicy, Operation, Resource
from tenure.kernel.errors import PermissionDenied, Unauthenticated, UnsupportedCapability
from tenure.kernel.events import LOCAL


@dataclass(frozen=True)
class Request:
    """A request to do one operation. `target` and `payload` are fixed when it is prepared."""

    caller: str
    command: str
    operation: Operation = "run"
    resource: str | None = None
    target: str | None = None
    payload: Any = None
    spend: dict[str, int | float] = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    reads_only: bool = False
    publisher: str | None = None
    approvers: list[list[str]] = field(default_factory=list)
    """Who could consent when it was prepared. Admission goes by the rules as they are then."""
    consented_at: float | None = None
    consented_by: str = LOCAL
    terms: str | None = None
    """Those of an extension's command."""
    is_new: bool = False
    """Whether an update in this home has added the command, or changed its terms."""
    is_setup: bool = False
    """Made by the owner's `add-mcp` or `update` to list a server's tools, so it needs no grant."""


class Permit(NamedTuple):
    """The result of an allowed request: the reason, and the conditions still to be met."""

    reason: str
    consent: float | None
    approvers: list[list[str]]
    """The approvers of each matching rule that names any."""
    needs_service: bool
    resource: Resource | None

    def prepared(self, request: Request) -> Request:
        target = self.resource.url if self.resource else None
        return replace(request, target=target, approvers=self.approvers)


def subjects_of(caller: str, logins: dict[str, Login]) -> list[str]:
    """The names that rules may match a caller by. Only the local user has logins."""
    return [*(login.subject for login in logins.values() if caller == LOCAL), caller]


def without_tenant(subject: str) -> str:
    """`token:ci` for `acme/token:ci`. Any other kind of subject stays as it is."""
    tenant, _, name = subject.partition("/")
    return name if ":" not in tenant and name else subject


def authorize(
    request: Request, policy: AccessPolicy, status: GrantStatus, logins: dict[str, Login]
) -> Permit:
    """Permits or raises. A revocation or deny rule wins; else every matching allow applies."""
    subjects = subjects_of(request.caller, logins)
    what = request.command, request.resource, request.operation
    if status.revoked:
        raise PermissionDenied(
            f"Access to {request.command} was revoked.",
            _how_to_allow(replace(request, operation="run"), status.revoked),
        )
    for number, denial in enumerate(policy.deny, 1):
        if denial.covers(*what) and denial.applies_to([*subjects, without_tenant(request.caller)]):
            raise PermissionDenied(
                f"Deny rule {number} of {POLICY} refuses {request.command}.",
                "Only a change to that rule can allow it.",
            )
    if is_waiting(request, status):
        raise PermissionDenied(
            f"{request.command} ({request.terms}) is new or changed since an update.",
            f"It waits for `tenure ext allow {request.command.partition('.')[0]}`. To leave it to "
            f"{POLICY}, add --by-policy.",
        )
    covering = {n: rule for n, rule in enumerate(policy.allow, 1) if rule.covers(*what)}
    rules = {n: rule for n, rule in covering.items() if rule.applies_to(subjects)}
    reasons = [f"allow rule {number} of {POLICY}" for number in rules]
    if _is_granted(request, status):
        reasons.append("`tenure ext allow`")
    if request.is_setup:
        reasons.append("the owner, who is listing its tools")
    if not reasons:
        wanted = {name.partition(":")[0] for rule in covering.values() for name in rule.subject}
        for name in sorted(wanted & policy.logins.keys() - logins.keys()):
            if request.caller == LOCAL:
                raise login_required(name)
        raise PermissionDenied(f"Nothing allows {_describe(request)}.", _how_to_allow(request))
    for number, rule in rules.items():
        _check_limit(request, rule.limit, number)
    consents = [rule.consent for rule in rules.values() if rule.consent]
    return Permit(
        f"Allowed by {' and '.join(reasons)}.",
        min(consents) if consents and request.operation in ("run", "program") else None,
        [rule.approvers for rule in rules.values() if rule.approvers],
        any(rule.service for rule in rules.values()),
        _resource(request, policy, logins),
    )


def is_waiting(request: Request, status: GrantStatus) -> bool:
    """Whether the command came with an update that no `allow` has seen, whatever rule covers it."""
    return request.is_new and request.terms not in (status.accepted or ())


def _is_granted(request: Request, status: GrantStatus) -> bool:
    return (
        request.caller == LOCAL
        and request.operation in status.operations
        and request.publisher == status.publisher
        # Another host may have installed a release that the grant has not seen.
        and (status.accepted is None or request.terms in (None, *status.accepted))
        and (request.resource is None or request.resource in status.resources)
    )


def _check_limit(request: Request, limit: dict[str, float], number: int) -> None:
    if request.reads_only:
        return
    for unit, most in limit.items():
        # An action that does not say what it costs must not slip under the limit.
        if (spend := request.spend.get(unit, float("inf"))) > most:
            cost = f"{spend:.15g}" if unit in request.spend else "an unstated amount of"
            raise PermissionDenied(
                f"{request.command} spends {cost} {unit}, "
                f"and allow rule {number} of {POLICY} permits {most:.15g} at a time.",
                "Spend less, or raise that limit.",
            )


def _resource(request: Request, policy: AccessPolicy, logins: dict[str, Login]) -> Resource | None:
    name = request.resource
    if name is None:
        return None
    if (resource := policy.resources.get(name)) is None:
        raise PermissionDenied(
            f"{request.command} uses the resource {name}, which this home does not have.",
            f"Add [resources.{name}] with its `url` to {POLICY}.",
        )
    if request.target not in (None, resource.url):
        raise PermissionDenied(
            f"The address of {name} changed after this action was prepared.", "Make a new call."
        )
    if lacking := sorted(set(request.requires) - set(resource.guarantees)):
        raise UnsupportedCapability(
            f"{request.command} demands {' and '.join(lacking)}, which {name} does not guarantee.",
            f"If it does, say so in `guarantees` under [resources.{name}] in {POLICY}.",
        )
    if resource.login and request.caller != LOCAL:
        raise Unauthenticated(
            f"{name} needs a login, and the local user's is not lent to {request.caller}.",
            f"Call it from this machine, or give [resources.{name}] a secret of its own.",
        )
    if resource.login and resource.login not in logins:
        raise login_required(resource.login)
    return resource


def _describe(request: Request) -> str:
    verb = {
        "run": "run",
        "program": "run the whole program behind",
        "build": "build the environment of",
    }.get(request.operation, request.operation)
    using = f" with the resource {request.resource}" if request.resource else ""
    return f"{request.caller} to {verb} {request.command}{using}"


def _how_to_allow(request: Request, name: str | None = None) -> str:
    if request.caller != LOCAL or request.command.startswith("effect:"):
        return f"Add an [[allow]] rule to {POLICY} in the home, and lift any revocation."
    extra = "" if request.operation in ("run", "build") else f" --for {request.operation}"
    return f"Allow it with `tenure ext allow {name or request.command.partition('.')[0]}{extra}`."
