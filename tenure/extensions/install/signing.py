"""Ed25519 signatures over a release's digest, and the publishers whom a home trusts."""

import json
import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tenure.extensions.files import editing, read_json
from tenure.extensions.install.release import SIGNATURE, digest_of, files_of, refusal
from tenure.kernel.errors import InvalidArgument, NotFound, PermissionDenied

_SCHEME = "ed25519:"
_PUBLISHERS = "extensions/publishers.json"


def create_key(path: Path) -> None:
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(pem)


def sign(folder: Path, key_file: Path) -> str:
    """Put a signature in `folder`, and return the public key that checks it."""
    if any(path.samefile(key_file) for _, path in files_of(folder)):
        raise InvalidArgument(
            f"{key_file} is inside the extension, and would be published with it.",
            "Move the key out of the folder.",
        )
    try:
        key = serialization.load_pem_private_key(key_file.read_bytes(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InvalidArgument(
            f"{key_file} is not an unencrypted Ed25519 key in PEM form.",
            "Make one with `--new-key`.",
        )
    public = _SCHEME + key.public_key().public_bytes_raw().hex()
    signature = key.sign(_statement(digest_of(folder))).hex()
    (folder / SIGNATURE).unlink(missing_ok=True)
    (folder / SIGNATURE).write_text(json.dumps({"key": public, "signature": signature}) + "\n")
    return public


def signer_of(folder: Path, digest: str) -> str:
    """The public key that signed exactly these files."""
    try:
        signed = json.loads((folder / SIGNATURE).read_bytes())
        key = _public_key(signed["key"])
        key.verify(bytes.fromhex(signed["signature"]), _statement(digest))
    except FileNotFoundError:
        raise PermissionDenied(
            "The release is not signed.",
            "Its publisher can sign it with `tenure ext sign`.",
        ) from None
    except InvalidSignature:
        raise refusal("its files are not the ones that were signed") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError):
        raise refusal(f"{SIGNATURE} is damaged") from None
    return _SCHEME + key.public_bytes_raw().hex()


def trusted(home: Path) -> dict[str, str]:
    """The public keys of the publishers whom a home trusts, by name."""
    return dict(read_json(home / _PUBLISHERS, {}))


def trust(home: Path, name: str, key: str) -> None:
    try:
        key = _SCHEME + _public_key(key.strip()).public_bytes_raw().hex()
    except ValueError:
        raise InvalidArgument(
            f"{key!r} is not a public key.",
            "Give the `ed25519:...` line that `tenure ext sign` printed.",
        ) from None
    with editing(home / _PUBLISHERS, {}) as keys:
        keys[name] = key


def distrust(home: Path, name: str) -> None:
    with editing(home / _PUBLISHERS, {}) as keys:
        if keys.pop(name, None) is None:
            raise NotFound(f"No publisher is called {name!r}.", "See `tenure ext trust`.")


def require_trusted(home: Path, key: str) -> None:
    if key not in trusted(home).values():
        raise PermissionDenied(
            f"The release is signed by {key}, which this home does not trust.",
            "Get the key from the publisher, not from this message, "
            "then run `tenure ext trust NAME KEY`.",
        )


def _public_key(text: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(text.removeprefix(_SCHEME)))


def _statement(digest: str) -> bytes:
    # The prefix keeps a signature made for anything else from passing as a release's.
    return f"tenure-extension-v1 {digest}".encode()
