"""Finds the policy's patterns that match nothing installed, such as a mistyped deny."""

from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import filter as matching
from pathlib import Path

from tenure.extensions import POLICY
from tenure.extensions.broker.policy import read_policy
from tenure.extensions.profile import ExtensionProfile


def unmatched_rules(home: Path) -> Iterator[str]:
    """A sentence for each. An agent's own effects are known only when it runs, so they pass."""
    policy, profile = read_policy(home), ExtensionProfile(home / "extensions")
    names, aliases = list[str](), dict[str, str]()
    for extension in profile.current().extensions.values():
        names.append(f"{extension.name}.describe")
        for name, command in profile.manifest(extension.digest).commands.items():
            names.append(whole := f"{extension.name}.{name}")
            aliases |= {f"{extension.name}.{alias}": whole for alias in command.aliases}
    for kind, rules in ("Deny", policy.deny), ("Allow", policy.allow):
        for number, rule in enumerate(rules, 1):
            for pattern in rule.command:
                if pattern == "*" or pattern.startswith("effect:") or matching(names, pattern):
                    continue
                near = aliases.get(pattern) or next(iter(get_close_matches(pattern, names, 1)), "")
                yield (
                    f"{kind} rule {number} of {POLICY}: {pattern!r} matches no installed command."
                    + (near and f" Did you mean {near!r}?")
                )
