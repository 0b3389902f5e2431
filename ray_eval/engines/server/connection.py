"""Sends JSON to one origin, and waits for it through an outage."""

import json
import os
import sys
import textwrap
import time
from typing import Any, Self

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader

from ray_eval.core.errors import printable
from ray_eval.engines.served import (
    Address,
    NotFound,
    Refused,
    ServerError,
    WrongAccess,
)

_CONNECT_SECONDS = 10
_FIRST_READ_SECONDS = 15
_LEAST_READ_SECONDS = 60
_BUSY = 429
_PASSING = (408, _BUSY, 502, 503, 504, *range(520, 525))  # The last are Cloudflare's.
# These may be the request's own fault, and so get only a few seconds.
_CRASHED, _ABSENT = 500, 404
_MOST_DOUBTFUL = 5
_MOST_TRIES = 300  # Each one takes a frame of the stack.
_TRIES_UNTOLD = 4
_LONGEST_QUOTE = 300


class _Patience(urllib3.Retry):
    """Gives up after a time, or at once if the server was down for that long already."""

    seconds = 0.0
    was_down = False
    since: float | None = None

    def new(self, **changes: Any) -> Self:
        retry = super().new(**changes)
        retry.seconds = self.seconds
        retry.was_down = self.was_down
        retry.since = self.since or time.monotonic()
        if len(retry.history) == _TRIES_UNTOLD:
            print(f"Waiting up to {self.seconds:g} s for a server.", file=sys.stderr)
        return retry

    def is_exhausted(self) -> bool:
        doubtful = sum(attempt.status in (_CRASHED, _ABSENT) for attempt in self.history)
        is_late = self.was_down or time.monotonic() - (self.since or 0) > self.seconds
        has_waited = is_late and len(self.history) > 1  # A connection may just have been idle.
        return super().is_exhausted() or has_waited or doubtful > _MOST_DOUBTFUL

    def parse_retry_after(self, retry_after: str) -> float:
        try:
            seconds = super().parse_retry_after(retry_after)
        except InvalidHeader:
            return 1
        if seconds > self.seconds:
            raise ServerError(
                f"the server asks for a wait of {seconds:.0f} s, which is more than the job's "
                "patience. Run the job again later, or raise --patience."
            )
        return seconds


class Connection:
    """Several threads may use it. It follows no redirect, and heeds no proxy setting."""

    def __init__(self, address: Address) -> None:
        self._key = _key_in(address.key_variable)
        self._headers = {"Content-Type": "application/json"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        try:
            self._pool = urllib3.connection_from_url(
                address.url, maxsize=address.concurrency, block=True
            )
        except HTTPError:
            raise WrongAccess("its host or port is not valid. Check the URL.") from None
        self._base = (urllib3.util.parse_url(address.url).path or "").rstrip("/") or "/v1"
        self._patience = address.patience
        self._is_down = False
        """Keeps the job's other evaluations from each waiting as long again."""
        self.has_answered = False
        """Once a server is known, a 404 may be its gateway's while it restarts."""
        self.breaks = 0
        """Counts the requests that were answered only after a failure."""

    def close(self) -> None:
        self._pool.close()

    def get_first(self, path: str) -> Any:
        """Does not wait long for a port that is closed or silent, which is often a typo."""
        return self._request(path, None, _FIRST_READ_SECONDS, failures=2)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """A path that begins with ../ lies beside the API's /v1."""
        seconds = max(self._patience, _LEAST_READ_SECONDS)
        return self._request(path, json.dumps(body, default=str).encode(), seconds)

    def quoted(self, text: object) -> str:
        """Makes a server's words safe to show and to store. Some servers repeat the key."""
        hidden = str(text).replace(self._key, "[key]") if self._key else str(text)
        return printable(textwrap.shorten(hidden, _LONGEST_QUOTE, placeholder=" …"))

    def _request(
        self, path: str, body: bytes | None, seconds: float, failures: int | None = None
    ) -> Any:
        base = self._base.removesuffix("/v1") if path.startswith("../") else self._base
        target = f"{base}/{path.removeprefix('../')}"
        retries = _Patience(
            total=_MOST_TRIES,
            connect=failures,
            read=failures,
            other=0,  # such as a certificate that is not valid
            allowed_methods=None,
            status_forcelist=[*_PASSING, _CRASHED, *([_ABSENT] if self.has_answered else [])],
            backoff_factor=0.25,
            backoff_max=max(5, self._patience / 100),
            raise_on_status=False,
        )
        retries.seconds = self._patience
        retries.was_down = self._is_down
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds)
        try:
            response = self._pool.urlopen(
                "POST" if body else "GET",
                target,
                body,
                self._headers,
                retries,
                redirect=False,
                timeout=timeout,
            )
        except HTTPError as error:
            self._is_down = True
            cause = self.quoted(getattr(error, "reason", error)).rpartition(">: ")[2]
            raise ServerError(
                f"the server does not answer ({cause}). Check the URL, and run the job again."
            ) from None
        if any(one.status != _BUSY for one in (response.retries or retries).history):
            self.breaks += 1
        self._is_down = response.status in (*_PASSING, _ABSENT)
        if response.status != 200:
            raise self._error(response.status, target, response.data)
        try:
            return json.loads(response.data)
        except ValueError:
            raise ServerError(
                f"the server's answer to {target} is not JSON. Give the URL of its "
                "OpenAI-compatible API, which usually ends in /v1."
            ) from None

    def _error(self, status: int, target: str, content: bytes) -> ServerError:
        if status in (401, 403) and self._key:
            return WrongAccess("the server does not take the key. Check the variable's value.")
        if status in (401, 403):
            return WrongAccess("the server wants a key. Name its variable with --api-key-env.")
        if 300 <= status < 400:
            return WrongAccess("the server redirects, which is not followed. Give the final URL.")
        said = self.quoted(_message_in(content)).rstrip(".")
        message = f"the server answers {target} with status {status} ({said})."
        if status in (404, 405, 501):
            return NotFound(message)
        if status not in (*_PASSING, _CRASHED):
            return Refused(message)
        return ServerError(f"{message} Check its log, or lower --concurrency, and run again.")


def _key_in(variable: str | None) -> str:
    """No message repeats the variable's name, which may be a key that was given by mistake."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise WrongAccess("the variable that api_key_env names is not set. Put the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise WrongAccess("the key has a character that no header can hold. Check the variable.")
    return key


def _message_in(content: bytes) -> object:
    try:
        return json.loads(content)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return content.decode(errors="replace")
