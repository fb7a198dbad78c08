"""Puts together the branch of a host's tree that serves the setting `notify_url`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing

from tenure.adapters.secrets import reveal_setting
from tenure.adapters.webhook import Webhook
from tenure.bridge import LoopThread
from tenure.host.assembly import pool
from tenure.host.plugins import Plugin, open_secrets
from tenure.host.settings import Settings
from tenure.host.system import System
from tenure.observability.notifier import Notifier
from tenure.supervision.supervisor import Child


def notifier_branch(
    settings: Settings, plugins: Sequence[Plugin], system: System, resources: ExitStack
) -> Child:
    """Call it before the system starts. Of the hosts that notify, the one of the lowest id does."""
    secrets = open_secrets(settings, resources, plugins)
    given = settings.notify_url, settings.notify_secret
    webhook = Webhook(*(reveal_setting(secrets, each or "") for each in given))
    workers = pool("notifier", 2, resources)
    loop = resources.enter_context(closing(LoopThread("tenure-notifier"))).loop
    membership = system.peers.membership if system.peers else None
    if membership:
        membership.profile = membership.profile._replace(notifies=True)

    def leads() -> bool:
        others = membership.others if membership else {}
        return not any(each.notifies and host < system.host for host, each in others.items())

    return Child(
        "notifier", lambda _: Notifier.start(system.ports, loop, workers, webhook.post, leads)
    )
