import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tenure.extensions.author import Call, Failed, command, serve


def ask_bank(call: Call, method: str, body: dict | None = None) -> dict:
    access = call.admit()  # The broker's last check. Nothing comes between it and the send.
    request = Request(
        f"{access.url}/charges/{call.action_id}",
        data=body and json.dumps(body).encode(),
        headers={"Authorization": f"Bearer {access.credential}"},
        method=method,
    )
    with urlopen(request, timeout=30) as reply:
        return json.load(reply)


@command
def charge(call: Call, customer: str, cents: int) -> dict:
    try:
        return ask_bank(call, "POST", {"customer": customer, "cents": cents})
    except HTTPError as error:
        if error.code < 500:  # The bank answered, and said no.
            raise Failed(f"The bank declined: {error.reason}.", done=False) from None
        raise Failed(f"The bank broke down: {error}") from None
    except OSError as error:  # With no `done=False`, Tenure marks the action uncertain.
        raise Failed(f"The bank did not answer: {error}") from None


@command
def find(call: Call) -> dict:
    try:
        return {"done": True, "result": ask_bank(call, "GET")}
    except HTTPError as error:
        if error.code == 404:
            return {"done": False}
        raise


if __name__ == "__main__":
    serve()
