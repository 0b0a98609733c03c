"""The credentials of one run, with which both ends of every Dask connection prove who they are."""

from typing import NamedTuple

from distributed import Security


class Credentials(NamedTuple):
    certificate: str
    key: str

    @classmethod
    def new(cls) -> "Credentials":
        made = Security.temporary()
        return cls(made.tls_worker_cert, made.tls_worker_key)

    def security(self) -> Security:
        parts = {"cert": self.certificate, "key": self.key}
        roles = ("client", "scheduler", "worker")
        own = {f"tls_{role}_{part}": text for role in roles for part, text in parts.items()}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **own)
