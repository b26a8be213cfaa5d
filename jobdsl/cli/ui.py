"""The command that serves the dashboard to a browser."""

import contextlib
import signal
import tempfile
import threading
from pathlib import Path

import click

from jobdsl.api.session import Session
from jobdsl.cli.app import register_command


@register_command("ui", "--open", "--port 8750")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1. Default: any free port.")
@click.option("--open", "opens_browser", is_flag=True, help="Open the page in your browser.")
def serve_dashboard(session: Session, port: int, opens_browser: bool) -> None:
    """Serve the dashboard on this machine, and print its address, until Ctrl-C or SIGTERM."""
    import webbrowser

    from jobdsl.dashboard.server import DashboardServer

    session.whoami()  # Report a missing login here, not on the page.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        DashboardServer(session, port) as server,
        tempfile.NamedTemporaryFile("w", prefix="jobdsl-", suffix=".html") as redirect,
        contextlib.suppress(KeyboardInterrupt),
    ):
        click.echo(server.url)
        click.echo("Anyone with this URL can act as you. Ctrl-C stops the dashboard.", err=True)
        if opens_browser:
            # Redirect through a private file, because other users can read a browser's command line.
            print(f'<meta http-equiv="refresh" content="0; url={server.url}">', file=redirect, flush=True)
            threading.Thread(target=webbrowser.open, args=[Path(redirect.name).as_uri()], daemon=True).start()
        server.serve_forever()
