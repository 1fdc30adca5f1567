"""Checks that a bucket is writable. It signs its own requests, as a node may have no S3 client."""

from __future__ import annotations

import hashlib
import hmac
import os
import re
import socket
import ssl
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Mapping
from urllib.parse import quote, urlsplit

_EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
_MEANINGS = {
    "InvalidAccessKeyId": "the access key is not known there",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "ExpiredToken": "the session token has expired",
    "InvalidToken": "the session token is wrong",
    "NoSuchBucket": "there is no such bucket",
    "InvalidBucketName": "there is no such bucket",
    "AccessDenied": "the key may not write there",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
}


class Refused(Exception):
    """The storage refused the request, and would refuse it from any machine."""


class Unreachable(Exception):
    """The storage did not answer this machine, or its answer was not that of S3."""


def complete_keys(env: dict[str, str]) -> None:
    """Sets both AWS's and MinIO's names from either, since libraries read one or the other."""
    connection = env.get("AWS_S3_ENDPOINT", "").strip()  # as OpenShift AI's connections name it
    if connection and not env.get("AWS_ENDPOINT_URL"):
        env["AWS_ENDPOINT_URL"] = connection if "://" in connection else f"https://{connection}"
    for aws, minio in (
        ("AWS_ACCESS_KEY_ID", "MINIO_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "MINIO_SECRET_ACCESS_KEY"),
        ("AWS_ENDPOINT_URL", "MINIO_URL"),
        ("AWS_DEFAULT_REGION", "AWS_REGION"),
    ):
        value = env.get(aws) or env.get(minio)
        if value:
            env[aws] = value
            env[minio] = env.get(minio) or value
    if env.get("AWS_ENDPOINT_URL_S3"):
        env.setdefault("MINIO_URL", env["AWS_ENDPOINT_URL_S3"])
    if env.get("MINIO_URL"):  # with no region, pyarrow would ask AWS for the bucket's
        for name in ("AWS_DEFAULT_REGION", "AWS_REGION"):
            env[name] = env.get(name) or "us-east-1"
    env.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def prove_writable(
    storage: str, env: Mapping[str, str], trust: ssl.SSLContext, seconds: float
) -> None:
    """Writes and deletes an empty object under the s3:// URL `storage`.

    Raises Refused or Unreachable if it cannot. `seconds` is the timeout of each request.
    """
    bucket, _, prefix = storage[len("s3://") :].partition("/")
    key = f"{prefix}/.launcher-check-{os.urandom(8).hex()}".lstrip("/")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
    for _ in range(2):  # the first answer may name the bucket's region
        url = _bucket_url(env, bucket, region) + "/" + quote(key)
        where = f"{storage} at {urlsplit(url).netloc}"
        try:
            _send("PUT", url, env, region, trust, seconds)
        except urllib.error.HTTPError as error:
            with error:
                body = error.read(4096).decode(errors="replace")
            named = re.search("<Region>(.+?)</Region>", body)
            bucket_region = error.headers.get("x-amz-bucket-region") or (
                named[1] if named else region
            )
            if bucket_region == region:
                raise _error_for(where, error.code, body) from None
            region = bucket_region
        except (OSError, HTTPException, ValueError) as error:
            cause = _cause(getattr(error, "reason", None) or error)
            raise Unreachable(f"cannot reach {where}: {cause}") from None
        else:
            # A key that may only add objects can still write checkpoints.
            with suppress(OSError, HTTPException):
                _send("DELETE", url, env, region, trust, seconds)
            return
    raise Refused(f"cannot write to {storage}: it keeps naming another region")


def signed_headers(
    method: str, url: str, env: Mapping[str, str], region: str, now: str
) -> dict[str, str]:
    """Returns the headers of AWS Signature Version 4, for a request with no body or query."""
    parts = urlsplit(url)
    headers = {
        # urllib would add one, and Ceph refuses a request whose Content-Type is not signed.
        "content-type": "application/octet-stream",
        "host": parts.netloc,
        "x-amz-content-sha256": _EMPTY_SHA256,
        "x-amz-date": now,
    }
    if env.get("AWS_SESSION_TOKEN"):
        headers["x-amz-security-token"] = env["AWS_SESSION_TOKEN"]
    names = ";".join(headers)
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    listed = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = "\n".join([method, parts.path, "", listed, names, _EMPTY_SHA256])
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
    key = os.fsencode("AWS4" + env["AWS_SECRET_ACCESS_KEY"])
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    credential = f"Credential={env['AWS_ACCESS_KEY_ID']}/{scope}"
    signature = f"AWS4-HMAC-SHA256 {credential}, SignedHeaders={names}, Signature={key.hex()}"
    return {**headers, "authorization": signature}


def _bucket_url(env: Mapping[str, str], bucket: str, region: str) -> str:
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if endpoint:
        return f"{'' if '://' in endpoint else 'https://'}{endpoint.rstrip('/')}/{bucket}"
    aws = f"s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"
    # No certificate covers a host name with further dots.
    return f"https://{aws}/{bucket}" if "." in bucket else f"https://{bucket}.{aws}"


def _send(
    method: str,
    url: str,
    env: Mapping[str, str],
    region: str,
    trust: ssl.SSLContext,
    seconds: float,
) -> None:
    headers = signed_headers(
        method, url, env, region, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    )
    body = b"" if method == "PUT" else None
    request = urllib.request.Request(url, body, headers, method=method)
    with urllib.request.urlopen(request, timeout=seconds, context=trust) as answer:
        if method == "PUT" and not answer.headers.get("ETag"):
            raise ValueError("what answers there is not S3")


def _error_for(where: str, status: int, body: str) -> Exception:
    code = re.search("<Code>(.*?)</Code>", body)
    if code and code[1] in _MEANINGS:
        return Refused(f"cannot write to {where}: {_MEANINGS[code[1]]} ({code[1]})")
    said = re.search("<Message>(.*?)</Message>", body)
    text = said[1] if said else " ".join(re.sub("<[^>]*>", " ", body).split())[:200]
    hint = "" if code else "\ntry: the address of the S3 API, not that of a web console"
    return Unreachable(f"cannot write to {where}: it answers {status} {text}{hint}")


def _cause(error: object) -> str:
    if isinstance(error, socket.gaierror):
        return "its name is not known here\ntry: check AWS_ENDPOINT_URL or MINIO_URL"
    if isinstance(error, socket.timeout):
        return "it does not answer; a firewall may be in the way"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted\ntry: --storage-ca with the file of its CA"
    if "WRONG_VERSION_NUMBER" in str(error):
        return "it does not speak TLS\ntry: begin the endpoint with http://"
    return str(getattr(error, "strerror", None) or error)
