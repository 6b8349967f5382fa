"""Which addresses a webhook may go to. No test here opens a connection."""

import asyncio
import socket

import pytest

from fullstop.common import http_client

LINK_LOCAL = [
    *("169.254.0.1", "169.254.255.254", "fe80::1", "fe80::1%1", "febf::1", "fd00:ec2::254"),
    *(
        "::ffff:169.254.0.1",
        "::ffff:a9fe:1",
        "::ffff:0:a9fe:1",
        "::169.254.0.1",
        "64:ff9b::a9fe:1",
        "2002:a9fe:1::",
    ),
]


def address_info(host):
    return (socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, 80))


@pytest.mark.parametrize("host", LINK_LOCAL)
def test_no_socket_is_made_for_a_link_local_address(host):
    with pytest.raises(http_client.LinkLocalError):
        http_client.open_socket_unless_link_local(address_info(host))


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "10.0.0.7", "169.253.255.255", "169.255.0.0", "::1", "::ffff:10.0.0.7", "2001:db8::a9fe:1"],
)
def test_other_addresses_are_allowed(host):
    assert not http_client.is_link_local(host)


@pytest.mark.parametrize("host", ["169.254.0.1", "2851995649", "0xa9fe0001", "169.254.1", "0251.0376.0.1"])
def test_behind_a_proxy_each_spelling_is_resolved_first(host):
    with pytest.raises(http_client.LinkLocalError):
        asyncio.run(http_client.refuse_link_local(host))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_client_judges_the_address_that_it_is_about_to_dial(host, monkeypatch, provider):
    """Loopback stands in for a link-local address, so a name is judged by what it resolves to."""
    monkeypatch.setattr(http_client, "is_link_local", lambda address: address in ("127.0.0.1", "::1"))
    monkeypatch.setenv("no_proxy", "*")
    receiver = provider.script()

    async def post():
        async with http_client.HttpClient(refuses_link_local=True) as client:
            await client.post(f"{provider.url.replace('127.0.0.1', host)}/{receiver.name}")

    with pytest.raises(Exception, match="link-local"):
        asyncio.run(post())
    assert receiver.count == 0
