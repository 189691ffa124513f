"""What counts as this machine, for the servers that answer it without a key."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address


def is_loopback(name: str) -> bool:
    """No name is looked up, since any site can point its own at this machine."""
    with suppress(ValueError):
        return name == "localhost" or ip_address(name).is_loopback
    return False


def is_local_request(headers: Mapping[bytes, bytes]) -> bool:
    """Whether a request with these ASGI headers is addressed to this machine, and not sent by another site's page."""
    host = headers.get(b"host", b"")
    name = host[1:].partition(b"]")[0] if host.startswith(b"[") else host.partition(b":")[0]
    return is_loopback(name.decode("latin-1")) and headers.get(b"origin") in (None, b"http://" + host)
