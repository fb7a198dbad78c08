"""Ed25519 signatures over a release's digest."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tenure.extensions.broker.publishers import SCHEME
from tenure.extensions.install.release import files_of, refusal
from tenure.extensions.listing import SIGNATURE, differences, digest_of_listing, listing_of
from tenure.kernel.errors import InvalidArgument, PermissionDenied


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
    public = SCHEME + key.public_key().public_bytes_raw().hex()
    signature = key.sign(_statement(digest_of_listing(files := listing_of(folder)))).hex()
    (folder / SIGNATURE).unlink(missing_ok=True)
    signed = {"key": public, "signature": signature, "files": files}
    (folder / SIGNATURE).write_text(json.dumps(signed) + "\n")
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
        problem = refusal(f"its files are not the ones that were signed{_which(folder, signed)}")
        fix = "If its publisher has changed them, they can run `tenure ext sign` again."
        raise InvalidArgument(problem.message, fix) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError):
        raise refusal(f"{SIGNATURE} is damaged") from None
    return SCHEME + key.public_bytes_raw().hex()


def _which(folder: Path, signed: dict[str, Any]) -> str:
    """Names the files that differ, if the signature lists them and does cover that list."""
    with suppress(InvalidSignature, LookupError):
        statement = _statement(digest_of_listing(signed["files"]))
        _public_key(signed["key"]).verify(bytes.fromhex(signed["signature"]), statement)
        with suppress(TypeError, ValueError):
            return f": {differences(signed['files'], listing_of(folder))}"
    return ""


def _public_key(text: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(text.removeprefix(SCHEME)))


def _statement(digest: str) -> bytes:
    # The prefix keeps a signature made for anything else from passing as a release's.
    return f"tenure-extension-v1 {digest}".encode()
