"""Turns text and facts about a session into *terms*, the numbers that the search index holds.

A term is a hash of the tenant and one word or fact. So every store splits and compares text in the
same way, no text is ever query syntax, and a search does not slow down for other tenants' words.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from hashlib import blake2b

from tenure.kernel.events import Json
from tenure.kernel.identity import digest
from tenure.kernel.results import is_file
from tenure.ports.store import SessionQuery

TEXT_MAX = 1_000_000
"""How many characters of one input or output are searched."""

_SEARCHABLE_MAX = 8192
_RUN_MAX = 3
_UNSPACED = re.compile(
    "(["
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
    "\u3005\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Chinese and Japanese
    "\uac00-\ud7a3"  # Korean, which joins particles to its words
    "]+)"
)
"""The scripts whose words cannot be told by spaces. They are found by short runs of characters."""
_IGNORED = re.compile("[\u00ad\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u200c\u200d\ufe00-\ufe0f]")
"""Accents, the vowel marks of Hebrew and Arabic, and characters that only affect display."""


class _Spacing(dict[int, str]):
    """A table for `str.translate` that leaves only words, with each emoji as one of its own."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        spaced = f" {character} " if category == "So" else " "
        self[code] = character if category[0] in "LNM" else spaced
        return self[code]


def of_content(tenant: str, content: Json) -> set[int]:
    """The terms of the words in an input, an output or a title. A file has only its name."""
    texts, room = [], TEXT_MAX
    for text in _texts(content):
        texts.append(text[:room])
        if (room := room - len(text)) <= 0:
            break
    return _hashed(tenant, "word", _words(" ".join(texts), range(1, _RUN_MAX + 1)))


def of_facts(
    tenant: str, agent: str | None, metadata: Json, senders: Iterable[str], top_level: bool
) -> set[int]:
    pairs = metadata.items() if isinstance(metadata, dict) else ()
    terms = _hashed(tenant, "metadata", (digest(_by_value(pair)) for pair in pairs))
    terms |= _hashed(tenant, "agent", filter(None, [agent])) | _hashed(tenant, "sender", senders)
    return terms | _hashed(tenant, "top level", [""] if top_level else [])


def of_query(tenant: str, query: SessionQuery) -> list[int]:
    """The terms that a session must all have. Text without a word gives one that none has."""
    senders = filter(None, [query.sender])
    terms = of_facts(tenant, query.indexed_agent, query.metadata, senders, query.top_level)
    if query.text:
        terms |= _hashed(tenant, "word", _words(query.text, [_RUN_MAX]) or [""])
    return sorted(terms)


def searchable(content: Json) -> str:
    """Text to look for parts of words in, or the parts to look for: without case or accents."""
    return _folded(" ".join(_texts(content))[:_SEARCHABLE_MAX]).replace("\0", " ")


def _by_value(value: Json) -> Json:
    """The value with 1 for 1.0, as JSON has only one kind of number."""

    def number(text: str) -> float:
        return int(exact) if (exact := float(text)).is_integer() else exact

    return json.loads(json.dumps(value), parse_float=number)


def _texts(content: Json) -> Iterator[str]:
    left = [content]
    while left:
        part = left.pop()
        if is_file(part):
            left.append(part.get("name"))
        elif isinstance(part, dict):
            is_text_part = part.get("type") == "text" and "text" in part
            left += [part["text"]] if is_text_part else reversed(part.values())
        elif isinstance(part, list):
            left += reversed(part)
        elif part is not None and not isinstance(part, bool):
            yield str(part)


def _folded(text: str) -> str:
    folded = unicodedata.normalize("NFKD", text).casefold().replace("\u0131", "i")
    return unicodedata.normalize("NFC", _IGNORED.sub("", folded))


def _words(text: str, run_lengths: Iterable[int]) -> set[str]:
    parts = _UNSPACED.split(_folded(text).translate(_Spacing()))
    words = set(" ".join(parts[::2]).split())
    for length in run_lengths:
        for run in parts[1::2]:
            words.update(run[at : at + length] for at in range(max(1, len(run) - length + 1)))
    return words


def _hashed(tenant: str, kind: str, values: Iterable[str]) -> set[int]:
    start = f"{tenant}/{kind}/".encode()
    hashes = (blake2b(start + value.encode(), digest_size=8).digest() for value in values)
    return {int.from_bytes(each) >> 1 for each in hashes}
