"""Fetches a media URL. The master can reach hosts that its clients cannot, so it contacts only the allowed ones."""

import asyncio
import base64
import re
from urllib.parse import unquote_to_bytes, urljoin

import aiohttp
from yarl import URL

from baton_common.errors import SetupError
from pd_master.media.attachment import MediaError

MAX_FILE_BYTES = 32 << 20
_TOO_LARGE = f"it is larger than {MAX_FILE_BYTES:,} bytes"
_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_MAX_ESCAPES = 2_000_000  # unescaping more would take seconds
_TIMEOUT_S = 30.0
_BLOCK_CHARACTERS = 1 << 20  # base 64 is decoded in blocks, since decoding holds the GIL
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaFetcher:
    def __init__(self, allowed_domains: str | None) -> None:
        self._allowed = {_host_and_port(entry.strip()) for entry in (allowed_domains or "").split(",") if entry.strip()}

    async def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return await asyncio.to_thread(_decode_data_url, url)
        if len(url) > _MAX_URL_CHARACTERS:
            raise MediaError("its URL is too long; the file itself must come as data:<type>;base64,<data>")
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False) as session,
            ):
                return await self._fetch(session, _parse(url))
        except TimeoutError:
            raise MediaError(f"it did not arrive within {_TIMEOUT_S:.0f} seconds") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise MediaError(f"it could not be fetched ({type(error).__name__})") from error

    async def _fetch(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            self._check(url)
            async with session.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as reply:
                if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                    url = _parse(urljoin(str(url), reply.headers["Location"]))
                elif reply.status != 200:
                    raise MediaError(f"its host answered {reply.status}")
                else:
                    return await _read_body(reply)
        raise MediaError(f"it was redirected more than {_MAX_REDIRECTS} times")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https"):
            raise MediaError("its URL must begin with data:, http: or https:")
        if not {(url.raw_host, None), (url.raw_host, url.port)} & self._allowed:
            host = url.host_port_subcomponent
            raise MediaError(f"{host!r:.260} is not among --allowed-media-domains; send a data: URL")


def _parse(text: str) -> URL:
    """Keeps a valid path and query exactly as they are, since they may be signed."""
    url = URL(text)
    if not re.fullmatch("[!-~]+", text):
        return url
    raw = URL(text, encoded=True)
    path, query = raw.raw_path, raw.raw_query_string
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _host_and_port(entry: str) -> tuple[str | None, int | None]:
    try:
        if re.search(r"[/@?#*\s]", entry):
            raise ValueError(entry)
        url = URL(f"//{entry}")
        return url.raw_host, url.explicit_port
    except ValueError:
        raise SetupError(f"--allowed-media-domains takes hosts such as example.com:8080, not {entry!r}.") from None


async def _read_body(reply: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    while (reply.content_length or 0) <= MAX_FILE_BYTES >= len(data):
        if not (block := await reply.content.readany()):
            return bytes(data)
        data += block
    raise MediaError(_TOO_LARGE)


def _decode_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    if text.count("%") > _MAX_ESCAPES:
        raise MediaError(f"its URL has more than {_MAX_ESCAPES:,} percent escapes; use plain base 64")
    data = unquote_to_bytes(text)
    if header.lower().endswith(";base64"):
        return _from_base64(data)
    if len(data) > MAX_FILE_BYTES:
        raise MediaError(_TOO_LARGE)
    return data


def _from_base64(text: bytes) -> bytes:
    """Also accepts line breaks, the URL-safe alphabet and missing padding, which are common and unambiguous."""
    digits = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if len(digits) * 3 // 4 > MAX_FILE_BYTES:
        raise MediaError(_TOO_LARGE)
    blocks = (digits[start : start + _BLOCK_CHARACTERS] for start in range(0, len(digits), _BLOCK_CHARACTERS))
    try:
        return b"".join(base64.b64decode(block + b"=" * (-len(block) % 4), validate=True) for block in blocks)
    except ValueError:
        raise MediaError("it is not valid base 64") from None
