"""Sets up --storage on a node: its variables, its CA, and a check that the node can write."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from ..protocol.errors import NodeError
from .context import NodeContext

_TIMEOUT_SECONDS = 10
_CERTIFICATE_VARIABLES = ("AWS_CA_BUNDLE", "SSL_CERT_FILE")  # botocore's, and pyarrow's


class StorageCheck:
    """Checks the storage in a thread while Ray starts. `passed` tells when it has succeeded."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._problem = ""
        self._storage = context.plan["storage"]
        self.passed = not self._storage

    def start(self, env: dict[str, str]) -> None:
        """Adds the storage's variables to `env`, and begins the check."""
        if not self._storage:
            return
        from ..protocol import (
            s3,  # imported late, since TLS costs memory that other clusters can save
        )

        env["LAUNCHER_STORAGE"] = self._storage
        s3.complete_keys(env)
        if self._context.secrets.get("storage_ca"):
            self._trust_authority(self._context.secrets["storage_ca"], env)
        if env.get("AWS_ACCESS_KEY_ID") and env.get("AWS_SECRET_ACCESS_KEY"):
            # urllib reads these from our own environment, and --setenv may have given them.
            os.environ.update({k: v for k, v in env.items() if k.lower().endswith("_proxy")})
            threading.Thread(target=self._try_writing, args=(dict(env),), daemon=True).start()
        elif env.keys() & {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"}:
            self._context.notice("the storage was not checked, as it is reached through a role")
            self.passed = True
        else:
            raise NodeError(
                f"this node has no keys for {self._storage}\n"
                "try: export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a --secret with them"
                "; OpenShift AI does not give the head the role of a --service-account"
            )

    def check(self) -> None:
        """Raises NodeError if the check has failed."""
        if self._problem:
            raise NodeError(self._problem)

    def _trust_authority(self, authority: str, env: dict[str, str]) -> None:
        import ssl

        system_bundle = ssl.get_default_verify_paths().cafile
        bundle = self._context.temp_dir / "authorities.pem"
        bundle.write_bytes(
            (Path(system_bundle).read_bytes() if system_bundle else b"") + f"\n{authority}".encode()
        )
        env.update(dict.fromkeys(_CERTIFICATE_VARIABLES, str(bundle)))

    def _try_writing(self, env: dict[str, str]) -> None:
        import ssl

        from ..protocol import s3

        try:
            trust = ssl.create_default_context(cafile=env.get("AWS_CA_BUNDLE"))
            s3.prove_writable(self._storage, env, trust, _TIMEOUT_SECONDS)
            self.passed = True
        except (s3.Refused, s3.Unreachable, OSError) as error:
            self._problem = str(error)
