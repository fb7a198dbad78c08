"""What model calls use, as amounts to spend and as OpenTelemetry's `gen_ai.*` attributes."""

from __future__ import annotations

from tenure.kernel.events import Amounts
from tenure.turn.calls import detached
from tenure.turn.environment import annotate_span
from tenure.turn.turn import Turn

_KINDS = ("input_tokens", "output_tokens")
_MODEL_MAX = 200


def used(model: object, input: int, output: int, total: int) -> Amounts:
    """The amounts of one request. They are also given by model, if `model` is its name."""
    amounts: Amounts = dict(zip(_KINDS, (input, output), strict=True))
    if model and isinstance(model, str):
        amounts |= {f"{kind}/{model[:_MODEL_MAX]}": amounts[kind] for kind in _KINDS}
    return {"tokens": total} | amounts if total else {}


def add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


async def spend(turn: Turn, amounts: Amounts | int | None) -> None:
    """Charges what a call has on record. In stored format 1, that is only a count of tokens.

    So that count alone names the spend, and a replay finds it in either format.
    """
    if amounts:
        amounts = {"tokens": amounts} if isinstance(amounts, int) else amounts
        await detached.spend(turn._attempt, {"tokens": amounts["tokens"]}, amounts)


def trace(amounts: Amounts) -> None:
    """Adds the usage and the model to the span of the call that is running."""
    attributes: dict[str, object] = {
        f"gen_ai.usage.{kind}": amounts[kind] for kind in _KINDS if kind in amounts
    }
    models = {name.partition("/")[2] for name in amounts if "/" in name}
    if len(models) == 1:
        attributes |= dict.fromkeys(("gen_ai.request.model", "gen_ai.response.model"), *models)
    annotate_span.get()(attributes)
