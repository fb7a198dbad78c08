"""A plugin for the port `secrets`: `vault:MOUNT/PATH#FIELD` names a field in Vault's KV engine.

It finds Vault as Vault's own command line does, by VAULT_ADDR and VAULT_TOKEN.
"""

import os
import time

import httpx2

CACHE_SECONDS = 30
"""Tenure asks at each use of a secret, so this is how long a rotation may go unnoticed."""


class Vault:
    def __init__(self, settings, built_in):
        self._built_in = built_in
        self._http = httpx2.Client(timeout=5)
        self._cache = {}

    def reveal(self, reference):
        kind, _, name = reference.partition(":")
        if kind != "vault":
            return self._built_in.reveal(reference)
        secret, good_until = self._cache.get(name, (None, 0))
        if time.monotonic() >= good_until:
            secret = self._read(name)
            self._cache[name] = secret, time.monotonic() + CACHE_SECONDS
        return secret

    def close(self):
        self._http.close()

    def _read(self, name):
        location, _, field = name.partition("#")
        mount, _, path = location.partition("/")
        reply = self._http.get(
            f"{os.environ['VAULT_ADDR'].rstrip('/')}/v1/{mount}/data/{path}",
            headers={"X-Vault-Token": os.environ["VAULT_TOKEN"]},
        )
        return str(reply.raise_for_status().json()["data"]["data"][field])
