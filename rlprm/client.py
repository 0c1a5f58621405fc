"""Posting JSON to a service, with a deadline and bounded retries. An outage yields nothing, never a made-up answer."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import AfterValidator, Field
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.settings import Settings

logger = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_TRANSIENT_STATUSES = (408, 409, 425, 429)
_ABOUT_ONE_REQUEST = (400, 413, 422)
_LONGEST_REPLY = 2**27
_LONGEST_PAUSE = 120.0
_QUOTA_PAUSE = 10.0  # which doubles, so that three retries outlast a quota by the minute
_REFUSES_A_FIELD = re.compile("unsupported|unexpected|unrecognized", re.IGNORECASE)

Result = TypeVar("Result")
_StandIns = Mapping[str, str | None]
"""Fields that some servers refuse, each with the name to use then, or with None to leave it out."""


def _plain_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise ValueError("this is not a URL") from None
    if url.userinfo or url.query:
        raise ValueError("a URL is saved and logged, so it may hold no password or query; use `key_env`")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("start it with http:// or https://")
    return text.rstrip("/")


class ServiceSettings(Settings):
    url: Annotated[str, AfterValidator(_plain_url)]
    key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds a bearer token. The token itself is never a setting."""
    deadline_seconds: float = Field(default=120, gt=0)
    """For each attempt."""
    retries: int = Field(default=3, ge=0, le=10)
    concurrency: int = Field(default=8, gt=0, le=256)
    patience: int = Field(default=3, gt=0)
    """Stop the run when this many batches in a row get no answer at all."""

    def key(self) -> str:
        key = os.environ.get(self.key_env or "", "").strip()
        if self.key_env and not (key and key.isascii() and key.isprintable()):
            raise UserError("key_env names a variable that holds no usable token. Export the token under that name.")
        return key


class EndpointSettings(ServiceSettings):
    """Of an OpenAI-compatible API."""

    extra_body: dict[str, Any] = {}
    """Further fields of each request."""


@dataclass
class Failure(Exception):
    """Of one request."""

    reason: str
    is_transient: bool = True
    retry_after: float = 0.0
    first_pause: float = 0.25


class _ExtrasRefused(Exception):
    pass


def _is_transient(outcome: object) -> bool:
    return isinstance(outcome, Failure) and outcome.is_transient


def _pause(state: Any) -> float:
    failure = state.outcome.exception()
    return min(max(wait_exponential(failure.first_pause)(state), failure.retry_after), _LONGEST_PAUSE)


class Client:
    def __init__(self, settings: ServiceSettings, extras: Mapping[str, Any] | None = None) -> None:
        """`extras` are fields that a request can do without. They are sent until a server's error names one."""
        self._settings, self._key, self._extras = settings, settings.key(), dict(extras or {})
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(
            headers={"Content-Type": "application/json"} | authorization,
            timeout=settings.deadline_seconds,
            trust_env=httpx.URL(settings.url).host not in LOOPBACK,  # a proxy has no business with local traffic
        )
        attempts = stop_after_attempt(settings.retries + 1)
        self._retrying = Retrying(stop=attempts, wait=_pause, retry=retry_if_exception(_is_transient), reraise=True)
        self._silent_batches = 0
        self._refused: set[str] = set()

    def post_all(
        self, path: str, bodies: Sequence[Any], read: Callable[[Any, Any], Result], stand_ins: _StandIns | None = None
    ) -> list[Result | None]:
        """`read(body, reply)` for each body, or None if it fails. `read` raises if the reply is not as it should be."""
        outcomes: list[Any] = []

        def post(body: Any) -> Result | Failure:
            # In an outage, each of a large batch's requests would otherwise wait out its own retries.
            recent = outcomes[-2 * self._settings.concurrency :]
            if len(recent) == 2 * self._settings.concurrency and all(map(_is_transient, recent)):
                return recent[-1]
            try:
                outcome = self._retrying(self._attempt, path, body, read, stand_ins or {})
            except Failure as failure:
                outcome = failure
            outcomes.append(outcome)
            return outcome

        with ThreadPoolExecutor(self._settings.concurrency) as threads:
            results = list(threads.map(post, bodies))
        url, failures = self._settings.url, [result.reason for result in results if isinstance(result, Failure)]
        self._silent_batches = self._silent_batches + 1 if failures and len(failures) == len(bodies) else 0
        if self._silent_batches >= self._settings.patience:
            raise UserError(f"{url} has stopped answering: {failures[0]}. Check the server, then resume.")
        if failures:
            logger.warning("%d of %d requests to %s got no answer: %s.", len(failures), len(bodies), url, failures[0])
        return [None if isinstance(result, Failure) else result for result in results]

    def _attempt(self, path: str, body: Any, read: Callable[[Any, Any], Result], stand_ins: _StandIns) -> Result:
        renamed = {key: other for key, other in stand_ins.items() if key in self._refused}
        sent = {name: value for key, value in body.items() if (name := renamed.get(key, key))}
        try:
            reply = self._exchange(path, sent, self._extras)
        except _ExtrasRefused:
            if refused := self._extras:
                self._extras = {}
                logger.warning("%s refuses `%s`, so requests now go without.", self._settings.url, next(iter(refused)))
            return self._attempt(path, body, read, stand_ins)
        except Failure as failure:
            named = {key for key in stand_ins if key in sent and key in failure.reason}
            if failure.is_transient or not (named and _REFUSES_A_FIELD.search(failure.reason)):
                raise
            self._refused.update(named)
            return self._attempt(path, body, read, stand_ins)
        try:
            return read(body, json.loads(reply))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"its reply is not as expected ({self._harmless(repr(error))})") from None

    def _exchange(self, path: str, body: Any, extras: Mapping[str, Any]) -> bytes:
        url, deadline = self._settings.url, time.monotonic() + self._settings.deadline_seconds
        reply = bytearray()
        try:
            with self._http.stream("POST", url + path, content=json.dumps({**extras, **body})) as response:
                for chunk in response.iter_bytes():  # httpx times each read, so a trickle could last for ever
                    reply += chunk
                    if time.monotonic() > deadline or len(reply) > _LONGEST_REPLY:
                        raise Failure("its reply passed the deadline, or has no end")
        except httpx.HTTPError as error:
            raise Failure(f"{type(error).__name__} ({self._harmless(str(error))})") from None
        if (status := response.status_code) == 200:
            return bytes(reply)
        # Servers differ in status and in wording.
        if status != 429 and status <= 501 and any(field.encode() in reply.lower() for field in extras):
            raise _ExtrasRefused
        reason = f"HTTP {status} ({self._harmless(reply.decode(errors='replace'))})"
        if status in (401, 403):
            raise UserError(f"{url} refused access, with HTTP {status}. Check the token that `key_env` names.")
        if status >= 500 or status in _TRANSIENT_STATUSES:
            pause = response.headers.get("Retry-After", "")
            if pause.isdecimal():
                raise Failure(reason, retry_after=float(pause))
            raise Failure(reason, first_pause=_QUOTA_PAUSE) if status == 429 else Failure(reason)
        if status in _ABOUT_ONE_REQUEST:
            raise Failure(reason, is_transient=False)
        raise UserError(f"{url + path} answered {reason}. Check the URL and the model's name.")

    def _harmless(self, text: str) -> str:
        """Servers may echo the token."""
        return printable((text.replace(self._key, "***") if self._key else text)[:200])
