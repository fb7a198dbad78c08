"""Changes one value in lines of JSON, which gets past the syntax more often than changing bytes."""

import json

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 0.5, -0.0, 1e308, float("inf"), float("nan")),
    *(2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**400),
    *("", " ", "x", "\0", "\ud800", "../x", "é\U0001f600", "x" * 300, "1"),
    *([], [[]], [None], ["x"], [1, 2], {}, {"": None}, {"x": 1}, {"\ud800": 1}, {"$": "x"}),
]
_DEEP = "a deep value"


def lines(values):
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)


def mutated(data, random):
    """The input with one line changed, or None if the line that chance picks is not JSON."""
    texts = data.split(b"\n")
    at = random.randrange(max(1, len(texts) - 1))
    if random.random() < 0.1:
        texts[at : at + 1] = random.choice([[], [texts[at], random.choice(texts)]])
        return b"\n".join(texts)
    try:
        root = [json.loads(texts[at])]
        places = list(_places(root))
        holder, key = random.choice(places)
        other, other_key = random.choice(places)
        copy = json.loads(json.dumps(other[other_key]))
        if holder is not root and random.random() < 0.15:
            del holder[key]
        else:
            holder[key] = random.choice([copy] * 8 + [_DEEP] + ODD_VALUES)
        text = json.dumps(root[0]).replace("Infinity", "1e999")
    except (ValueError, RecursionError):
        return None
    depth = random.choice([70, 250, 1500])
    texts[at] = text.replace(json.dumps(_DEEP), "[" * depth + "]" * depth).encode()
    return b"\n".join(texts)


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)
