"""What a caller may do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from tenure.api.service import DEFAULT_TENANT
from tenure.kernel.errors import InvalidArgument, PermissionDenied
from tenure.values import checks

Role: TypeAlias = Literal["reader", "client", "operator"]
Reach: TypeAlias = Literal["session", "tenant", "host"]
"""What a method touches: the one session that it names, a tenant's sessions, or every tenant's."""

ROLES: tuple[Role, ...] = get_args(Role)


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

    def __post_init__(self) -> None:
        checks.tenant(checks.name(self.tenant, "A tenant's name"))
        if self.role not in ROLES:
            raise InvalidArgument(f"There is no role {self.role!r}.", f"Use: {', '.join(ROLES)}.")
        checks.name(self.name, "A caller's name")
        checks.amount(self.expires_at, "expires_at")
        if checks.optional_name(self.session, "A session's id") and self.all_tenants:
            raise InvalidArgument("A session belongs to one tenant.", "Name that tenant.")

    def require(self, role: Role, reach: Reach, session_id: object = None) -> None:
        """The answer depends on nothing stored, so a refusal tells no one what exists."""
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

    def acting_for(self, tenant: str | None) -> str:
        if self.all_tenants:
            return self.tenant if tenant is None else checks.tenant(tenant)
        if tenant not in (None, self.tenant):
            raise PermissionDenied(
                f"The caller is limited to tenant {self.tenant!r}.", "Leave the tenant out."
            )
        return self.tenant


OWNER = Grant(role="operator", name="owner", all_tenants=True)
"""For whoever can read the home, open the Unix socket or write to the host's stdin."""
