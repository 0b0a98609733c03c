"""A cluster's own connections: their credentials, their addresses, and whether they get through."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed import Security
from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import Comm, connect, listen

from gpuselect._errors import NoSuchGpuError

_SECONDS_TO_CONNECT = 5.0


class Credentials(NamedTuple):
    """With these, both ends of every connection prove that they belong to this run."""

    certificate: str
    key: str

    @classmethod
    def new(cls) -> "Credentials":
        """Dask's own would be valid from this very second, so a slow clock would refuse them."""
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=gpu")
        begin, end = (datetime.now(UTC) + timedelta(days) for days in (-365, 3650))
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, begin, end)
        return cls(
            builder.sign(key, SHA256()).public_bytes(Encoding.PEM).decode(),
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        )

    def security(self) -> Security:
        parts = {"cert": self.certificate, "key": self.key}
        roles = ("client", "scheduler", "worker")
        own = {f"tls_{role}_{part}": text for role in roles for part, text in parts.items()}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **own)


def own_address(others: Iterable[str]) -> str:
    """The address from which this machine reaches most of them. Loopback comes last."""
    found = []
    for other in others:
        with contextlib.suppress(OSError):
            family, *_, target = socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM)[0]
            # This sends nothing. It only makes the kernel choose a route.
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                found.append(str(probe.getsockname()[0]))
    if not found:
        raise NoSuchGpuError(
            "a cluster's machines must reach each other without ssh, and no route leads there",
            "run this program on one of the hosts, or use `gpuselect submit --hosts`",
        )
    return max(found, key=lambda e: (not ipaddress.ip_address(e).is_loopback, found.count(e)))


async def connect_to(address: str, security: Security) -> Comm:
    arguments = security.get_connection_args("worker")
    return cast(Comm, await connect(address, _SECONDS_TO_CONNECT, **arguments))


async def reaches(route: Sequence[str], security: Security) -> bool:
    """Whether this process reaches the first of these probes, and that probe the next."""
    with contextlib.suppress(OSError):
        connection = await connect_to(route[0], security)
        try:
            await connection.write(route[1:])
            return bool(await asyncio.wait_for(connection.read(), 3 * _SECONDS_TO_CONNECT))
        finally:
            connection.abort()
    return False


def probe(address: str, security: Security) -> Any:
    """It stands for this host's workers, which start only later."""

    async def answer(connection: Comm) -> None:
        rest = await connection.read()
        await connection.write(not rest or await reaches(rest, security))
        await connection.close()

    arguments = security.get_listen_args("worker")
    return listen(f"tls://{unparse_host_port(address, 0)}", answer, **arguments)
