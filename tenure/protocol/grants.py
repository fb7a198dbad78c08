"""Grants, which say what a caller may do."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import get_args
from urllib.parse import quote

from msgspec import structs

from tenure.api.service import DEFAULT_TENANT
from tenure.kernel.command_table import Reach, Role
from tenure.kernel.commands import Create
from tenure.kernel.errors import InvalidArgument, PermissionDenied
from tenure.kernel.events import LOCAL, Json
from tenure.values import checks, validation

ROLES: tuple[Role, ...] = get_args(Role)
SIGNAL_PREFIX = "signal:"

_NO_WISHES = Create()


@dataclass(frozen=True)
class Grant:
    """A role in a tenant, or in one of its sessions. Events name the caller as `name`."""

    tenant: str = DEFAULT_TENANT
    role: Role = "client"
    name: str = "client"
    session: str | None = None
    expires_at: float | None = None
    """In seconds since 1970. Open connections end then, too."""
    all_tenants: bool = False
    """It may act for any tenant, and see the host as a whole."""
    _: KW_ONLY
    staff: bool | None = None
    """Whether it is more than an end user. If this is not given, a token is staff unless it is for
    one session, and the grant of a mounted route is staff if it is an operator's."""
    allow: Collection[str] = field(default=(), hash=False)
    """The methods that an end user may call besides their usual ones, if the role suffices.
    An entry `signal:NAME` lets them send that signal."""
    agent: str | None = None
    metadata: Json = field(default=None, hash=False)
    budget: Mapping[str, float] | None = field(default=None, hash=False)
    """These three are what its sessions are made with. Only staff may choose otherwise."""

    def __post_init__(self) -> None:
        checks.tenant(checks.name(self.tenant, "A tenant's name"))
        if self.role not in ROLES:
            raise InvalidArgument(f"There is no role {self.role!r}.", f"Use: {', '.join(ROLES)}.")
        checks.name(self.name, "A caller's name")
        checks.amount(self.expires_at, "expires_at")
        if checks.optional_name(self.session, "A session's id") and self.all_tenants:
            raise InvalidArgument("A session belongs to one tenant.", "Name that tenant.")
        if not isinstance(self.staff, bool | None):
            raise InvalidArgument(f"staff cannot be {self.staff!r:.80}.", "Pass True or False.")
        is_list = isinstance(self.allow, Collection) and not isinstance(self.allow, str)
        if not (is_list and all(isinstance(name, str) for name in self.allow)):
            raise InvalidArgument(
                f"allow cannot be {self.allow!r:.80}.", 'Write it as allow=["session.close"].'
            )
        if "effect.resolve" in self.allow:
            raise InvalidArgument(
                "An end user can never settle an uncertain effect.", "Make the caller staff."
            )
        if "session.signal" in self.allow:
            raise InvalidArgument(
                "An end user may send only signals that are named.", 'Allow each as "signal:NAME".'
            )
        validation.checked(self._creation)

    @property
    def subject(self) -> str:
        """What the access policy calls the caller. A name counts only within its tenant."""
        if self is OWNER:
            return LOCAL
        tenant = "" if self.tenant == DEFAULT_TENANT else f"{quote(self.tenant, safe='@')}/"
        return f"{tenant}token:{self.name}"

    def staff_by_default(self, staff: bool) -> Grant:
        return replace(self, staff=staff) if self.staff is None else self

    def require(
        self,
        method: str,
        role: Role,
        reach: Reach,
        session_id: object = None,
        *,
        end_users: bool = False,
    ) -> None:
        """Raises `PermissionDenied` unless the caller may use the method.

        The answer depends on nothing stored, so a refusal tells no one what exists.
        """
        if ROLES.index(self.role) < ROLES.index(role):
            raise PermissionDenied(
                f"This needs the role {role}, and the caller has {self.role}.",
                f"Use a token made with `tenure token create --role {role}`.",
            )
        if self.session is not None and (reach != "session" or session_id != self.session):
            raise PermissionDenied(
                f"The caller is limited to session {self.session!r}.",
                "Use a token that has no such limit.",
            )
        if reach == "host" and not self.all_tenants:
            raise PermissionDenied(
                f"This concerns the whole host, and the caller is limited to {self.tenant!r}.",
                "Use a token made with `tenure token create --all-tenants`.",
            )
        if not (self.staff or end_users or method in self.allow):
            raise PermissionDenied(
                f"{method} is for staff, and the caller is an end user.",
                "Use a grant with staff=True, or a token made with `tenure token create --staff`.",
            )

    def require_signal(self, name: str) -> None:
        """A signal speaks for the world, so an end user sends only those that are named."""
        if not (self.staff or SIGNAL_PREFIX + name in self.allow):
            raise PermissionDenied(
                f"The signal {name!r:.80} is for staff, and the caller is an end user.",
                f"Use a grant whose allow has {SIGNAL_PREFIX + name!r:.80}.",
            )

    def creation(self, asked: Create) -> Create:
        """What a session that this caller makes is made with."""
        if asked == _NO_WISHES:
            return self._creation
        chosen = {name: wish for name, wish in structs.asdict(asked).items() if wish is not None}
        self.require_staff_to_choose(" or ".join(chosen))
        return structs.replace(self._creation, **chosen)

    def lists_only_for(self) -> str | None:
        """The subject whose sessions the caller may list, or None for all of the tenant's."""
        if self.staff or "session.list" in self.allow:
            return None
        if self.name == Grant.name:
            raise PermissionDenied(
                "An end user lists the sessions that they have sent to, and this one has no name.",
                'Give each user\'s grant a name of its own, or allow=["session.list"] if all of '
                "the tenant's sessions are theirs.",
            )
        return self.subject

    def require_staff_to_choose(self, name: str) -> None:
        if not self.staff:
            raise PermissionDenied(
                f"An end user cannot choose the {name}.",
                "Leave it out. Only staff can set it, or the grant where that has a place for it.",
            )

    @property
    def _creation(self) -> Create:
        return Create(self.agent, self.metadata, self.budget)  # type: ignore[arg-type]

    def acting_for(self, tenant: str | None) -> str:
        if self.all_tenants:
            return self.tenant if tenant is None else checks.tenant(tenant)
        if tenant not in (None, self.tenant):
            raise PermissionDenied(
                f"The caller is limited to tenant {self.tenant!r}.", "Leave the tenant out."
            )
        return self.tenant


OWNER = Grant(role="operator", name="owner", all_tenants=True, staff=True)
"""For whoever can read the home, open the Unix socket or write to the host's stdin."""
