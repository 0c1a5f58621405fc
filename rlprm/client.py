"""Posting JSON to a service, with a deadline and bounded retries. An outage yields nothing, never a made-up answer."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import AfterValidator, Field

from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.settings import Settings

logger = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PASSING_FAULTS = (408, 409, 425, 429)
_ABOUT_ONE_REQUEST = (400, 413, 422)
_LONGEST_REPLY = 2**27
_LONGEST_PAUSE = 20.0

Result = TypeVar("Result")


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


class _Failure(Exception):
    def __init__(self, reason: str, may_pass: bool = True, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.may_pass, self.pause = may_pass, pause


class Client:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings, self._key = settings, settings.key()
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=settings.deadline_seconds,
            trust_env=httpx.URL(settings.url).host not in LOOPBACK,  # a proxy has no business with local traffic
        )
        self._silent_batches = 0

    def post_all(self, path: str, bodies: Sequence[Any], read: Callable[[Any, Any], Result]) -> list[Result | None]:
        """`read(body, reply)` for each body, or None if it fails. `read` raises if the reply is not as it should be."""
        outcomes: list[Any] = []

        def post(body: Any) -> Result | _Failure:
            # In an outage, each of a large batch's requests would otherwise wait out its own retries.
            recent = outcomes[-2 * self._settings.concurrency :]
            if len(recent) == 2 * self._settings.concurrency and all(getattr(o, "may_pass", False) for o in recent):
                return recent[-1]
            outcomes.append(outcome := self._retrying(path, body, read))
            return outcome

        with ThreadPoolExecutor(self._settings.concurrency) as threads:
            results = list(threads.map(post, bodies))
        self._account_for([result for result in results if isinstance(result, _Failure)], len(results))
        return [None if isinstance(result, _Failure) else result for result in results]

    def _account_for(self, failures: Sequence[_Failure], requests: int) -> None:
        url = self._settings.url
        self._silent_batches = self._silent_batches + 1 if failures and len(failures) == requests else 0
        if self._silent_batches >= self._settings.patience:
            raise UserError(f"{url} has stopped answering: {failures[0]}. Check the server, then resume.")
        if failures:
            logger.warning("%d of %d requests to %s got no answer: %s.", len(failures), requests, url, failures[0])

    def _retrying(self, path: str, body: Any, read: Callable[[Any, Any], Result]) -> Result | _Failure:
        for attempt in range(self._settings.retries + 1):
            try:
                return read(body, json.loads(self._exchange(path, body)))
            except _Failure as error:
                failure = error
            except UserError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                failure = _Failure(f"its reply is not as expected ({self._harmless(repr(error))})")
            if not failure.may_pass or attempt == self._settings.retries:
                break
            time.sleep(min(max(0.25 * 2**attempt, failure.pause), _LONGEST_PAUSE))
        return failure

    def _exchange(self, path: str, body: Any) -> bytes:
        url, deadline = self._settings.url, time.monotonic() + self._settings.deadline_seconds
        reply = bytearray()
        try:
            headers = {"Content-Type": "application/json"}
            with self._http.stream("POST", url + path, content=json.dumps(body), headers=headers) as response:
                for chunk in response.iter_bytes():  # httpx times each read, so a trickle could last for ever
                    reply += chunk
                    if time.monotonic() > deadline or len(reply) > _LONGEST_REPLY:
                        raise _Failure("its reply passed the deadline, or has no end")
        except httpx.HTTPError as error:
            raise _Failure(f"{type(error).__name__} ({self._harmless(str(error))})") from None
        if (status := response.status_code) == 200:
            return bytes(reply)
        reason = f"HTTP {status} ({self._harmless(reply.decode(errors='replace'))})"
        if status in (401, 403):
            raise UserError(f"{url} refused access, with HTTP {status}. Check the token that `key_env` names.")
        if status >= 500 or status in _PASSING_FAULTS:
            pause = response.headers.get("Retry-After", "")
            raise _Failure(reason, pause=float(pause) if pause.isdecimal() else 0.0)
        if status in _ABOUT_ONE_REQUEST:
            raise _Failure(reason, may_pass=False)
        raise UserError(f"{url + path} answered {reason}. Check the URL and the model's name.")

    def _harmless(self, text: str) -> str:
        """Servers may echo the token."""
        return printable((text.replace(self._key, "***") if self._key else text)[:200])
