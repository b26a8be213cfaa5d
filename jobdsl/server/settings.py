"""The settings of one server."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from jobdsl.errors import Error


@dataclass(frozen=True)
class ServerSettings:
    """The options of `jobdsl listen`. `origins` lists the web origins that may open a WebSocket."""

    address: str = "127.0.0.1"
    port: int = 8848
    certificate: Path | None = None
    private_key: Path | None = None
    origins: tuple[str, ...] = ()
    max_connections: int = 64
    max_request_bytes: int = 2**30
    login_timeout_seconds: float = 60.0

    def create_tls_context(self) -> ssl.SSLContext | None:
        """Return the TLS context for `certificate`, or None if that is unset. Raise `Error` if it is invalid."""
        if self.certificate is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # The empty password makes an encrypted key an error, since a connection's process cannot prompt.
            context.load_cert_chain(self.certificate, self.private_key, password="")
        except OSError as error:
            raise Error(
                f"Cannot load the PEM certificate {self.certificate} with the unencrypted private key in "
                f"{self.private_key or self.certificate}: {error}"
            ) from error
        return context
