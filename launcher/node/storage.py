"""A node's part in --storage: its variables, its trust, and the proof that it can write there."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from .context import Failure, NodeContext

_SECONDS = 10
_CERTIFICATE_VARIABLES = ("AWS_CA_BUNDLE", "SSL_CERT_FILE")  # botocore's, and pyarrow's


class StorageCheck:
    """Runs while Ray starts."""

    def __init__(self, context: NodeContext) -> None:
        self._context, self._problem = context, ""
        self._storage: str = context.plan["storage"]
        self.passed = not self._storage

    def begin(self, env: dict[str, str]) -> None:
        if not self._storage:
            return
        from . import s3  # with TLS, it would cost every other cluster memory too

        env["LAUNCHER_STORAGE"] = self._storage
        s3.complete_keys(env)
        if self._context.secrets.get("storage_ca"):
            self._trust(self._context.secrets["storage_ca"], env)
        if env.get("AWS_ACCESS_KEY_ID") and env.get("AWS_SECRET_ACCESS_KEY"):
            # urllib reads these from our own environment, and --setenv may have given them.
            os.environ.update({k: v for k, v in env.items() if k.lower().endswith("_proxy")})
            threading.Thread(target=self._prove, args=(dict(env),), daemon=True).start()
        elif env.keys() & {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"}:
            self._context.notice("the storage was not checked, as it is reached through a role")
            self.passed = True
        else:
            raise Failure(
                f"this node has no keys for {self._storage}\n"
                "try: export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a --secret with them"
            )

    def check(self) -> None:
        if self._problem:
            raise Failure(self._problem)

    def _trust(self, authority: str, env: dict[str, str]) -> None:
        import ssl

        usual = ssl.get_default_verify_paths().cafile
        bundle = self._context.temp / "authorities.pem"
        bundle.write_bytes((Path(usual).read_bytes() if usual else b"") + f"\n{authority}".encode())
        env.update(dict.fromkeys(_CERTIFICATE_VARIABLES, str(bundle)))

    def _prove(self, env: dict[str, str]) -> None:
        import ssl

        from . import s3

        try:
            trust = ssl.create_default_context(cafile=env.get("AWS_CA_BUNDLE"))
            s3.prove_writable(self._storage, env, trust, _SECONDS)
            self.passed = True
        except (s3.Refused, s3.Unreachable, OSError) as error:
            self._problem = str(error)
