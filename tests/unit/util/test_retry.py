"""Backoff, polling and retries, on a clock that only sleeping moves."""

import ssl
from itertools import islice, repeat

import pytest
import requests

from launcher.errors import ClusterError, TransientError
from launcher.util import http, retry
from launcher.util.retry import Retrying, backoff, polling


class Clock:
    def __init__(self):
        self.pauses = []
        self.sleep = self.pauses.append

    def monotonic(self):
        return sum(self.pauses)


@pytest.fixture
def pauses(monkeypatch):
    clock = Clock()
    for module in (retry, http):
        monkeypatch.setattr(module, "time", clock)
    return clock.pauses


def failing(times, error):
    """Returns an action that raises `error` so many times, and then succeeds."""
    errors = [error] * times

    def action():
        if errors:
            raise errors.pop()
        return "done"

    return action


def test_backoff_grows_up_to_its_limit():
    assert list(islice(backoff(1, 2, 5), 5)) == [1, 2, 4, 5, 5]
    assert next(backoff(9, 2, 5)) == 5
    assert next(islice(backoff(1.0, 10, 5), 1000, None)) == 5


def test_polling_starts_at_once_and_polls_a_last_time_after_the_deadline(pauses):
    assert [sum(pauses) for _ in polling(repeat(2), 5)] == [0, 2, 4, 6]


def test_polling_with_no_time_left_polls_once(pauses):
    assert [sum(pauses) for _ in polling(repeat(2), 0)] == [0]


def test_polling_ends_with_its_pauses(pauses):
    assert [sum(pauses) for _ in polling([1, 100])] == [0, 1, 101]


def test_a_broken_connection_is_retried_for_90_seconds_with_one_warning(pauses, caplog):
    with pytest.raises(TransientError):
        Retrying("site", lambda: True).retry(failing(100, TransientError("down")))
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert caplog.messages == ["lost the connection to site; trying again"]


def test_a_patient_retry_has_no_time_limit(pauses):
    retrying = Retrying("site", lambda: True)
    with retrying.without_deadline():
        assert retrying.retry(failing(100, TransientError("down"))) == "done"
    assert len(pauses) == 100
    assert not retrying.has_no_deadline


def test_a_connection_that_never_worked_is_not_retried(pauses):
    with pytest.raises(TransientError):
        Retrying("site", lambda: False).retry(failing(1, TransientError("down")))
    assert pauses == []


def test_on_break_can_end_the_retries(pauses):
    retrying = Retrying("site", lambda: True)
    retrying.on_break = failing(1, ClusterError("it has ended"))
    with pytest.raises(ClusterError):
        retrying.retry(failing(1, TransientError("down")))
    assert pauses == []


def test_an_http_request_is_retried_three_times(pauses):
    assert http.with_retries(failing(3, requests.ConnectionError())) == "done"
    assert pauses == [0.5, 2, 5]
    with pytest.raises(requests.ConnectionError):
        http.with_retries(failing(4, requests.ConnectionError()))


def test_an_untrusted_certificate_is_not_retried(pauses):
    error = requests.exceptions.SSLError()
    error.__cause__ = ssl.SSLCertVerificationError("self-signed")
    with pytest.raises(requests.exceptions.SSLError):
        http.with_retries(failing(1, error))
    assert pauses == []
