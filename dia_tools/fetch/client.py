"""HTTP transport with a timeout, bounded retries and a cache of validated replies.

astroquery builds the requests but does not send them: its cache stores pickles, including those
of error replies, and its parsers do not report truncation.
"""

import hashlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from dia_tools import __version__
from dia_tools.core.errors import DiaError, DiaWarning
from dia_tools.io.streams import open_output

_CACHE_LIFETIME = 7 * 86400  # seconds; variable-star catalogs and orbits are updated weekly
_MAX_REPLY_BYTES = 2**30
_MAX_RETRY_DELAY = 30  # seconds
_TOO_MANY_REQUESTS = 429


class ReplyError(Exception):
    """A reply is incomplete, malformed or an error report; another attempt may succeed."""


@dataclass(frozen=True)
class Client:
    timeout: float  # seconds for one attempt
    retry_count: int
    cache_directory: Path | None
    server: str | None = None  # replaces the scheme and host of every URL

    def send_request[T](self, url: str, payload: str | dict, parse: Callable[[bytes], T]) -> T:
        """Return `parse(reply)` for a POST of a text `payload` to `url`, or a GET with a dict.

        If `parse` raises ReplyError, the request is retried. A result of None is not cached,
        because a server that lacks a catalog also gives an empty reply.
        """
        if self.server:
            url = self.server.rstrip("/") + urlsplit(url).path
        key = hashlib.sha256(f"{url} {payload}".encode()).hexdigest()
        path = self.cache_directory and self.cache_directory / key
        if path and path.exists() and time.time() - path.stat().st_mtime < _CACHE_LIFETIME:
            try:
                return parse(path.read_bytes())
            except ReplyError:
                path.unlink()
        for attempt in range(self.retry_count + 1):
            time.sleep(min(2**attempt - 1, _MAX_RETRY_DELAY))
            try:
                result = parse(content := self._download_reply(url, payload))
            except (ReplyError, requests.RequestException, urllib3.exceptions.HTTPError) as error:
                cause = str(error)[:300]
            else:
                if path and result is not None:
                    _store_reply(path, content)
                return result
        raise DiaError(f"{url}: no valid reply in {self.retry_count + 1} attempt(s): {cause}")

    def _download_reply(self, url: str, payload: str | dict) -> bytes:
        deadline, content = time.monotonic() + self.timeout, bytearray()
        is_post = isinstance(payload, str)
        arguments: dict[str, Any] = {"data" if is_post else "params": payload}
        arguments["headers"] = {"User-Agent": f"dia-tools/{__version__}"}
        with requests.request(
            "POST" if is_post else "GET", url, timeout=self.timeout, stream=True, **arguments
        ) as response:
            # The timeout of `requests` limits each read, not the transfer.
            while block := response.raw.read1(2**20, decode_content=True):
                content += block
                if time.monotonic() > deadline:
                    raise ReplyError(f"the transfer timed out after {self.timeout:g} s")
                if len(content) > _MAX_REPLY_BYTES:
                    raise DiaError(f"{url}: the reply exceeds {_MAX_REPLY_BYTES >> 20} MiB")
        if response.ok:
            return bytes(content)
        cause = f"HTTP status {response.status_code}: {content[:200].decode(errors='replace')}"
        if response.status_code >= 500 or response.status_code == _TOO_MANY_REQUESTS:
            raise ReplyError(cause)
        raise DiaError(f"{url}: {cause}")


def _store_reply(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_output(str(path)) as stream:
            stream.write(content)
    except OSError as error:
        warnings.warn(f"{path.parent}: not cached ({error.strerror})", DiaWarning, stacklevel=1)
