"""The HTTP client for calls and webhooks: httpx on aiohttp, with sockets that outlast a long silence."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from functools import lru_cache
from ipaddress import IPv4Address, ip_address, ip_network
from typing import Any

import aiohttp
import httpx
import yarl
from httpx_aiohttp import AiohttpTransport

# NAT gateways forget a silent connection after about four minutes, and a call can be silent for longer.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 6}
# IPv6 addresses that end in an IPv4 one: mapped, translated, compatible, and the two of NAT64.
_CARRY_IPV4 = [
    ip_network(network)
    for network in ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96", "64:ff9b:1::/48")
]
# AWS serves its metadata here too, although the address is not link-local.
_METADATA = ip_address("fd00:ec2::254")
# Only connecting has its own limit. A step's time is one total deadline, which no byte extends.
_CONNECT = aiohttp.ClientTimeout(connect=10, sock_connect=10)
Posted = AbstractAsyncContextManager[aiohttp.ClientResponse]


class LinkLocalError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EACCES, "the address is link-local")


def is_link_local(host: str) -> bool:
    """`host` is a numeric address. Clouds serve a machine's credentials on link-local ones."""
    address = ip_address(host)
    if not isinstance(address, IPv4Address):
        if any(address in network for network in _CARRY_IPV4):
            address = IPv4Address(address.packed[-4:])
        else:
            address = address.sixtofour or address
    return address.is_link_local or address == _METADATA


def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # Linux and macOS name the first differently.
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def open_socket_unless_link_local(address: aiohttp.AddrInfoType) -> socket.socket:
    """It sees the very address that is dialled, so no spelling and no change in DNS gets past it."""
    if is_link_local(str(address[4][0])):
        raise LinkLocalError
    return open_socket(address)


async def refuse_link_local(host: str) -> None:
    """A name that cannot be resolved here is left to the proxy."""
    found = []
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    if any(is_link_local(str(address[4][0])) for address in found):
        raise LinkLocalError


def _with_login(proxy: httpx.Proxy) -> yarl.URL:
    """httpx keeps a proxy's user and password apart, and aiohttp takes them from its URL."""
    user, password = proxy.auth or (None, None)
    return yarl.URL(str(proxy.url)).with_user(user).with_password(password)


class _Transport(AiohttpTransport):
    refuses_link_local = False

    def get_client(self) -> aiohttp.ClientSession:
        is_checked = self.refuses_link_local and not self.proxy
        # A connection that the server is just closing makes a call `unknown`, so idle ones are dropped early.
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=2,
            socket_factory=open_socket_unless_link_local if is_checked else open_socket,
        )
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self.refuses_link_local and self.proxy:
            await refuse_link_local(request.url.host)  # Only the proxy is dialled from here.
        return await super().handle_async_request(request)

    def post(self, url: yarl.URL, headers: dict[str, str], body: bytes | AsyncIterator[bytes]) -> Posted:
        if not isinstance(self.client, aiohttp.ClientSession):
            self.client = self.get_client()
        return self.client.post(
            url,
            headers=headers,
            data=body,
            allow_redirects=False,
            timeout=_CONNECT,
            ssl=self.ssl_context,
            proxy=_with_login(self.proxy) if self.proxy else None,
        )


class HttpClient(httpx.AsyncClient):
    """It has no time limit and follows no redirect. Passing `transport=` instead would drop HTTPS_PROXY."""

    def __init__(self, refuses_link_local: bool = False) -> None:
        self._refuses_link_local = refuses_link_local
        self._route = lru_cache(maxsize=1024)(self._find_route)
        super().__init__(timeout=None)

    def post_once(
        self, url: httpx.URL, headers: dict[str, str], body: bytes | AsyncIterator[bytes]
    ) -> Posted:
        """For a provider's calls. It skips httpx's layers, which would double the CPU that a request takes."""
        transport, address = self._route(url)
        return transport.post(address, headers, body)

    def _find_route(self, url: httpx.URL) -> tuple[_Transport, yarl.URL]:
        """httpx still chooses the proxy."""
        transport = self._transport_for_url(url)
        assert isinstance(transport, _Transport) and not self._refuses_link_local
        return transport, yarl.URL(str(url), encoded=True)

    def _init_transport(self, *_: Any, **__: Any) -> httpx.AsyncBaseTransport:
        return self._init_proxy_transport(None)

    def _init_proxy_transport(
        self, proxy: httpx.Proxy | None, *_: Any, **__: Any
    ) -> httpx.AsyncBaseTransport:
        transport = _Transport(proxy=proxy)
        transport.refuses_link_local = self._refuses_link_local
        return transport
