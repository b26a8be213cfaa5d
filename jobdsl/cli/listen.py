"""The command that serves DolphinDB's clients."""

import contextlib
import signal
from pathlib import Path
from typing import Any

import click

from jobdsl.cli.app import get_home_option, register_sessionless_command
from jobdsl.home import Home
from jobdsl.server.settings import ServerSettings
from jobdsl.sizes import format_exact_size, parse_size

_PEM_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@register_sessionless_command("listen", "", "--address 0.0.0.0 --certificate server.pem --key server.key")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=ServerSettings.port, show_default=True, help="0 is any free port."
)
@click.option(
    "--address",
    metavar="IP",
    default=ServerSettings.address,
    show_default=True,
    help="Any but a loopback address requires --certificate.",
)
@click.option("--certificate", type=_PEM_FILE, help="A PEM certificate. With it, every client must use TLS.")
@click.option("--key", "private_key", type=_PEM_FILE, help="The private key, if the certificate's file lacks it.")
@click.option("--origin", "origins", metavar="URL", multiple=True, help="Accept WebSockets from pages of this origin.")
@click.option(
    "--max-connections",
    type=click.IntRange(1),
    default=ServerSettings.max_connections,
    show_default=True,
    help="The number of simultaneous connections.",
)
@click.option(
    "--max-request-size",
    "max_request_bytes",
    metavar="SIZE",
    type=parse_size,
    default=format_exact_size(ServerSettings.max_request_bytes),
    show_default=True,
    help="The size of one request, with its arguments.",
)
@click.option(
    "--login-timeout",
    "login_timeout_seconds",
    metavar="SECONDS",
    type=click.FloatRange(0, 86400, min_open=True),
    default=ServerSettings.login_timeout_seconds,
    show_default=True,
    help="Close a connection that has not logged in after this time.",
)
def serve_clients(**options: Any) -> None:
    """Serve DolphinDB's clients over TCP and WebSocket, until Ctrl-C or SIGTERM."""
    from jobdsl.server.listener import Listener

    if options["private_key"] and not options["certificate"]:
        raise click.UsageError("--key requires --certificate.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Listener(Home.find(get_home_option()), ServerSettings(**options)) as listener,
    ):
        address, port = listener.address
        click.echo(f"Listening on {address} port {port}")
        listener.serve_forever()
