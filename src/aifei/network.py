"""Facts about host names and addresses, and the guard that keeps a stranger's URL out of our own network."""

import asyncio
import enum
import ipaddress
import re
import socket
from collections.abc import Collection

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NUMERIC = r"[0-9][0-9a-fx.]*"  # Compiling this here would slow every start.
# IPv6 addresses that end in the IPv4 address which they lead to: mapped, compatible, and NAT64.
_CARRY_IPV4 = [ipaddress.IPv6Network(network) for network in ("::ffff:0:0/96", "::/96", "64:ff9b::/96")]


class Zone(enum.Enum):
    """Where an address leads. The value completes the sentence "This address is ..."."""

    PUBLIC = "public"
    PRIVATE = "on a private network"
    LINK_LOCAL = "link-local"
    LOOPBACK = "on this machine"


class AddressRefused(OSError):
    """A host has an address in a `zone` that the guard does not allow."""

    def __init__(self, host: str, zone: Zone) -> None:
        super().__init__(f"{host} is {zone.value}")
        self.zone = zone


def written_address(host: str | None) -> Address | None:
    """Return the address that a host is as written, in any spelling that a resolver would take. Nothing is resolved.

    `localhost` and the names below it count, because they are reserved for loopback (RFC 6761).
    """
    name = (host or "").lower().removeprefix("[").removesuffix("]").removesuffix(".")
    if name == "localhost" or name.endswith(".localhost"):
        return ipaddress.IPv4Address("127.0.0.1")
    try:
        # The C library also reads octal, hexadecimal and shortened forms, such as 0x7f000001 and 127.1.
        address = ipaddress.ip_address(socket.inet_aton(name) if re.fullmatch(_NUMERIC, name) else name)
    except (ValueError, OSError):
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str | None) -> bool:
    """Tell whether a host name or an address, as it is written, stands for this machine. Nothing is resolved."""
    address = written_address(host)
    return address is not None and address.is_loopback


def zone_of(text: str) -> Zone:
    """Return the zone of a numeric address. Whatever is neither public nor one of the others counts as private."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and not address.is_loopback:
        if any(address in network for network in _CARRY_IPV4):
            address = ipaddress.IPv4Address(address.packed[-4:])
        else:
            address = address.sixtofour or address
    if address.is_loopback or address.is_unspecified:  # A connection to 0.0.0.0 reaches this machine.
        return Zone.LOOPBACK
    if address.is_link_local:
        return Zone.LINK_LOCAL
    is_public = address.is_global and not address.is_multicast and not getattr(address, "is_site_local", False)
    return Zone.PUBLIC if is_public else Zone.PRIVATE


async def resolve(host: str, port: int) -> list[str]:
    """Return the numeric addresses of a host. Raises OSError if it has none."""
    if address := written_address(host):
        return ["127.0.0.1", "::1"] if "localhost" in host.lower() else [str(address)]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("that is not a host name") from None
    return list(dict.fromkeys(str(info[4][0]) for info in found))


def require_zones(host: str, addresses: Collection[str], allowed: Collection[Zone]) -> None:
    """Raise `AddressRefused` unless all of a host's addresses are in these zones.

    Connect only to the addresses that were judged: a second look-up of the name could give others.
    """
    for address in addresses:
        if (zone := zone_of(address)) not in allowed:
            raise AddressRefused(host, zone)
