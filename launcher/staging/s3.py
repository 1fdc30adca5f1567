"""Collects the S3 credentials for --storage, and checks that the bucket is writable."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Mapping, Set
from dataclasses import dataclass
from urllib.parse import urlsplit

from launcher.config.request import Request
from launcher.errors import ConfigError, StorageError
from launcher.node.protocol import s3
from launcher.util import paths
from launcher.util.files import read_ca_file
from launcher.util.progress import log

_MINIO_PAIR = {"MINIO_ACCESS_KEY", "MINIO_SECRET_ACCESS_KEY"}
_MINIO = {*_MINIO_PAIR, "MINIO_URL"}
_AWS_PAIR = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
_AWS_ENDPOINTS = {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_S3_ENDPOINT"}
_ENDPOINTS = {"MINIO_URL", *_AWS_ENDPOINTS}
_REGIONS = {"AWS_REGION", "AWS_DEFAULT_REGION"}
_KEYS = {*_AWS_PAIR, "AWS_SESSION_TOKEN", *_MINIO_PAIR}
# These variables name files and profiles that exist only on this machine.
_LOCAL = r"AWS_(CA_BUNDLE|(DEFAULT_)?PROFILE|\w+_FILE|CONTAINER_\w+|ROLE_\w+)"


@dataclass(frozen=True)
class S3Storage:
    """The S3 storage of a cluster. All attributes are empty without --storage.

    Attributes:
        url: The location, as s3://BUCKET/PREFIX.
        variables: The environment variables that every node gets as secrets.
        authority: A private CA for the endpoint, as PEM.
    """

    url: str
    variables: dict[str, str]
    authority: str

    @classmethod
    def of(
        cls, request: Request, given: Mapping[str, str], held: Set[str] = frozenset()
    ) -> S3Storage:
        """Returns the storage for a request.

        `given`, from --setenv, overrides this process's variables. So do the variables that the
        nodes get from Secrets, whose names are `held`.

        Raises ConfigError for a malformed address, and StorageError if there are no keys.
        """
        options = request.options
        if not options.storage:
            if "storage_ca" in request.explicit_options:
                raise ConfigError("--storage-ca needs --storage")
            return cls("", {}, "")
        if not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]{1,62}(/[^?#\0-\x1f]*)?", options.storage):
            raise ConfigError(
                f"{re.sub('//.*@', '//', options.storage)!r} is not a valid S3 location",
                hint="--storage s3://BUCKET/PREFIX, with the endpoint in AWS_ENDPOINT_URL",
            )
        # Keys from two places must not be mixed, and the shell's may be for anything.
        named = given.keys() | held
        ignored = set(_KEYS) if named >= _MINIO_PAIR or named >= _AWS_PAIR else set()
        if held & _ENDPOINTS:
            ignored |= _ENDPOINTS | _REGIONS
        ambient = {name: value for name, value in os.environ.items() if name not in ignored}
        variables = _s3_variables({**ambient, **given})
        if held & _REGIONS and not given.keys() & _REGIONS:
            variables = {name: value for name, value in variables.items() if name not in _REGIONS}
        has_keys = variables.keys() >= _AWS_PAIR
        if not (has_keys or options.secrets or options.service_account):
            raise StorageError(
                f"there are no keys for {options.storage}",
                hint="export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or MINIO_ACCESS_KEY and "
                "MINIO_SECRET_ACCESS_KEY; `aws configure export-credentials --format env` "
                "prints those of a profile",
            )
        file = options.storage_ca or os.environ.get("AWS_CA_BUNDLE")
        authority = read_ca_file(paths.expand_user(file)) if file else ""
        return cls(options.storage.rstrip("/"), variables, authority)

    def check(self) -> None:
        """Raises StorageError if the bucket refuses a write, before the job is queued.

        An unreachable endpoint is only logged, since the nodes may still reach it.
        """
        if not self.variables.keys() >= _AWS_PAIR:
            return
        trust = ssl.create_default_context(cadata=self.authority or None)
        trust.load_default_certs()
        try:
            s3.prove_writable(self.url, self.variables, trust, seconds=3)
        except s3.Refused as error:
            raise StorageError(str(error)) from None
        except s3.Unreachable as error:
            log.info("From here: %s; each node will try", str(error).partition("\n")[0])


def _s3_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the AWS and MinIO variables for the nodes, without whitespace around values."""
    found = {
        name: value.strip()
        for name, value in environ.items()
        if value.strip() and (name in _MINIO or re.fullmatch(rf"(?!{_LOCAL}$)AWS_\w+", name))
    }
    # With keys for both, MinIO's own endpoint must not be given AWS's keys, nor the reverse.
    if found.keys() >= _MINIO and not found.keys() & _AWS_ENDPOINTS:
        minio_key = found["MINIO_ACCESS_KEY"]
        if found.get("AWS_ACCESS_KEY_ID", minio_key) != minio_key:
            log.warning("both AWS's and MinIO's keys are set; --storage takes MinIO's")
        found["AWS_ACCESS_KEY_ID"] = minio_key
        found["AWS_SECRET_ACCESS_KEY"] = found["MINIO_SECRET_ACCESS_KEY"]
        found["AWS_SESSION_TOKEN"] = ""
    for name in found.keys() & _ENDPOINTS:
        scheme = "" if "://" in found[name] else "https://"
        found[name] = scheme + found[name].rstrip("/")
        if not re.fullmatch(r"https?://[^\s@]+", found[name]) or not urlsplit(found[name]).netloc:
            raise ConfigError(f"{name} is not an address", hint=f"{name}=https://HOST:PORT")
    if found:
        s3.complete_keys(found)
    return found
