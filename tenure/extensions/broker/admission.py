"""Admission: the check that each dispatch and each protected action must pass, in `Broker.admit`.

The order matters. It looks things up, commits the audit record, and only then makes the final
check, with nothing awaited between that check and the caller's send.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tenure.bridge import to_host_thread
from tenure.extensions import POLICY
from tenure.extensions.author import Access
from tenure.extensions.broker import editor_secrets
from tenure.extensions.broker.grants import Grants
from tenure.extensions.broker.logins import Login, Logins, server_token
from tenure.extensions.broker.policy import STORED, AccessPolicy, PolicyFile, Resource, fingerprint
from tenure.extensions.broker.publishers import is_same_publisher, require_trusted
from tenure.extensions.broker.rules import Permit, Request, authorize, subjects_of
from tenure.extensions.broker.service import DecisionClient, ServiceDecision
from tenure.extensions.outcomes import outcome_of
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.extensions.server_settings import ServerSettings
from tenure.kernel.errors import (
    DependencyUnavailable,
    PermissionDenied,
    TenureError,
    Unauthenticated,
)
from tenure.kernel.events import LOCAL, BrokerDecided
from tenure.kernel.rules.questions import check_approver
from tenure.ports.secrets import RevealSecret
from tenure.ports.store import StoreDown
from tenure.values.exceptions import describe

Record = Callable[[str, dict[str, Any]], Awaitable[None]]
"""Commits an event to the caller's session."""
_IsOpen = Callable[[], bool]

_RETRY_SECONDS = 0.25


class _Evaluation(NamedTuple):
    permit: Permit
    revocations: int
    logins: dict[str, Login]


class _Admission(NamedTuple):
    access: Access | None
    confirm: Callable[[], Awaitable[None]]
    """Makes the last check again, for a caller that has had to wait before it can send."""


class LocalRules:
    """Evaluates requests against a home's policy, keys and logins, read anew each time.

    The grants are in the store, so they count as of their last refresh.
    """

    def __init__(self, home: Path, grants: Grants) -> None:
        self.policy = PolicyFile(home)
        self._home = home
        self.grants = grants

    def evaluate(self, request: Request) -> Permit:
        """The permit that the rules would give now. It is a dry run, and admits nothing."""
        return self._evaluate(request).permit

    def sandbox(self, extension: str, publisher: str | None) -> SandboxGrant:
        """What has been granted to the sandbox of this publisher's extension."""
        granted_to, grant = self.grants.sandbox(extension)
        return grant if is_same_publisher(self._home, granted_to, publisher) else SandboxGrant()

    def subject(self, caller: str) -> str:
        with suppress(OSError, ValueError):  # Damaged logins are refused, and that is audited too.
            return subjects_of(caller, self._logins(self.policy.current()))[0]
        return caller

    def _logins(self, policy: AccessPolicy) -> dict[str, Login]:
        return Logins(self._home, policy).current() if policy.logins else {}

    def _evaluate(self, request: Request) -> _Evaluation:
        policy = self.policy.current()
        try:
            status = self.grants.status(request.command)
            logins = self._logins(policy)
            if request.publisher:
                require_trusted(self._home, request.publisher, request.command.partition(".")[0])
                if is_same_publisher(self._home, status.publisher, request.publisher):
                    status = status._replace(publisher=request.publisher)
        except (OSError, ValueError) as error:
            raise DependencyUnavailable(
                f"The trusted keys and logins in {self._home} cannot be read: {error}.",
                "Restore them, or delete them and trust and log in again.",
            ) from None
        return _Evaluation(authorize(request, policy, status, logins), status.revocations, logins)


class Broker(LocalRules):
    """Admits or refuses requests, hands out credentials, and audits each decision."""

    def __init__(self, home: Path, grants: Grants, reveal: RevealSecret) -> None:
        super().__init__(home, grants)
        self._audited_policy: AccessPolicy | None = None
        self._reveal = reveal
        self._client: DecisionClient | None = None

    async def refresh(self) -> None:
        """Reads the grants, and audits a new policy. Like a commit, it waits out an outage."""
        while True:
            with suppress(StoreDown):
                if (policy := self.policy.current()) is not self._audited_policy:
                    await to_host_thread(self._audit_policy, policy)
                return await to_host_thread(self.grants.refresh)
            await asyncio.sleep(_RETRY_SECONDS)

    def _audit_policy(self, policy: AccessPolicy) -> None:
        is_empty = policy == AccessPolicy()
        self.grants.note_state("policy", POLICY, fingerprint(policy), unless_first=is_empty)
        self._audited_policy = policy

    async def prepare(self, request: Request, record: Record) -> Permit:
        """Refuses early what could never be admitted, before anyone is asked for consent."""
        try:
            await self.refresh()
            return self.evaluate(request)
        except TenureError as refusal:
            await self.audit(request, record, "prepare", refusal)
            raise

    async def admit(
        self,
        request: Request,
        record: Record,
        *,
        action_id: str | None = None,
        with_credential: bool = False,
        is_open: _IsOpen = lambda: True,
        precondition: Callable[[], Awaitable[object]] | None = None,
    ) -> _Admission:
        """Return only if the request may go ahead at this instant."""
        stage = "action" if with_credential else "dispatch"
        answer = access = None
        try:
            await self.refresh()
            before = self._check(request, is_open)
            reason, resource = before.permit.reason, before.permit.resource
            if before.permit.needs_service:
                answer = await self._ask_service(request, before, stage, action_id)
                reason = f"{reason} The decision service agrees. {answer.reason}".strip()
            if with_credential and resource:
                access = Access(resource.url, await self._credential(request, resource))
            if precondition:
                await _require(precondition, request.command)
            if answer or access or precondition:  # so that no allow known to be void is recorded
                await self.refresh()
                self._check_again(request, is_open, before, answer)
        except TenureError as refusal:
            await self.audit(request, record, stage, refusal, action_id)
            raise

        async def confirm() -> None:
            try:
                await self.refresh()
                self._check_again(request, is_open, before, answer)
            except TenureError as refusal:
                await self.audit(request, record, stage, refusal, action_id)
                raise

        await self.audit(request, record, stage, reason, action_id)
        await confirm()
        return _Admission(access, confirm)

    async def audit(
        self,
        request: Request,
        record: Record,
        stage: str,
        answer: str | TenureError,
        action_id: str | None = None,
    ) -> None:
        """Record the reason for an allow, or a refusal."""
        entry = {
            "decision": decision_of(answer),
            "subject": self.subject(request.caller),
            "command": request.command,
            "resource": request.resource,
            "reason": answer if isinstance(answer, str) else answer.message,
            "operation": request.operation,
            "stage": stage,
            "spend": request.spend,
            "action_id": action_id,
        }
        try:
            await record(BrokerDecided.TYPE, entry)
        except Exception as error:
            raise DependencyUnavailable(
                f"The audit record could not be written ({error}).",
                "Nothing was sent. Try again when the store is well.",
            ) from error

    def _check(self, request: Request, is_open: _IsOpen) -> _Evaluation:
        if not is_open():
            raise PermissionDenied(
                "The call is finishing, so it gets no new protected action.", "Make a new call."
            )
        evaluation = self._evaluate(request)
        if (seconds := evaluation.permit.consent) is not None:
            if request.consented_at is None:
                raise PermissionDenied(
                    f"{request.command} needs consent, and has none.", "Make a new call."
                )
            if time.time() > request.consented_at + seconds:
                raise PermissionDenied(
                    f"The consent to {request.command} expired after {seconds:g} s.",
                    "Make a new call, which asks again.",
                )
            check_approver(request.consented_by, [request.caller], evaluation.permit.approvers)
        return evaluation

    def _check_again(
        self, request: Request, is_open: _IsOpen, before: _Evaluation, reply: ServiceDecision | None
    ) -> None:
        """Repeats the check, and refuses if anything that `before` rested on has changed."""
        now = self._check(request, is_open)
        if now.revocations != before.revocations:
            raise PermissionDenied(
                f"Access to {request.command} was revoked while it was being decided.",
                "Make a new call.",
            )
        if now.logins != before.logins:
            raise Unauthenticated("The login changed while this was decided.", "Make a new call.")
        if now.permit.resource != before.permit.resource or (
            now.permit.needs_service and (reply is None or reply.is_stale)
        ):
            raise DependencyUnavailable(
                "The decision went stale before it could be used.", "Nothing was sent. Try again."
            )

    async def _credential(self, request: Request, resource: Resource) -> str | None:
        if resource.login or resource.secret == STORED:
            logins = Logins(self._home, self.policy.current())
            try:
                return await to_host_thread(logins.credential, str(request.resource), resource)
            except (OSError, ValueError) as error:
                raise DependencyUnavailable(
                    f"The credential of {request.resource} cannot be read: {type(error).__name__}.",
                    "Nothing was sent. Run `tenure login` again.",
                ) from None
        return resource.secret and await self.secret(resource.secret)

    async def secret(self, reference: str) -> str:
        if reference.startswith(editor_secrets.SCHEME):
            store = self.policy.current().credentials.store
            return await to_host_thread(editor_secrets.reveal, self._home, store, reference)
        try:
            return await to_host_thread(self._reveal, reference)
        except TenureError as error:
            raise DependencyUnavailable(error.message, error.suggestion) from None

    async def server_token(
        self, extension: str, settings: ServerSettings, caller: str
    ) -> tuple[str, str]:
        """The id of the login to a remote MCP server, and an access token from it."""
        if caller != LOCAL:
            raise Unauthenticated(
                f"{extension} needs a login, and the local user's is not lent to {caller}.",
                "Add the server again, with a --header that holds a key.",
            )
        try:
            policy = self.policy.current()
            return await to_host_thread(server_token, self._home, policy, extension, settings)
        except (OSError, ValueError) as error:
            raise DependencyUnavailable(
                f"The login to {extension} cannot be read: {type(error).__name__}.",
                f"Nothing was sent. Run `tenure login {extension}` again.",
            ) from None

    async def _ask_service(
        self, request: Request, evaluation: _Evaluation, stage: str, action_id: str | None
    ) -> ServiceDecision:
        service = self.policy.current().service
        assert service, "the policy file was checked for this"
        if self._client is None or self._client.service != service:
            self._client = DecisionClient(service, self._reveal)
        question = {
            "subjects": subjects_of(request.caller, evaluation.logins),
            "command": request.command,
            "operation": request.operation,
            "stage": stage,
            "resource": request.resource,
            "target": request.target,
            "payload": request.payload,
            "spend": request.spend,
            "action_id": action_id,
        }
        answer = await self._client.decide(question, evaluation.revocations)
        if not answer.allowed:
            raise PermissionDenied(
                f"The decision service refuses {request.command}. {answer.reason}".strip(),
                "Ask whoever keeps that service.",
            )
        return answer


async def _require(precondition: Callable[[], Awaitable[object]], command: str) -> None:
    try:
        holds = await precondition()
    except Exception as error:
        if isinstance(error, TenureError) and outcome_of(error) in ("rejected", "cancelled"):
            raise
        raise DependencyUnavailable(
            f"The precondition of {command} could not be checked ({describe(error)}).",
            "Nothing was sent. Try again.",
        ) from error
    if holds is not True:
        raise PermissionDenied(
            f"The precondition of {command} no longer holds.",
            "Look at the current state, then make a new call.",
        )


def decision_of(answer: str | TenureError) -> str:
    match answer:
        case str():
            return "allow"
        case Unauthenticated():
            return "login_required"
        case DependencyUnavailable():
            return "undecided"
    return "deny"
