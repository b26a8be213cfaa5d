"""Mail, as in DolphinDB's httpClient plugin, and access to environment variables and secrets."""

import os
import time
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.lazy import import_lazily
from jobdsl.values import STRING, Dictionary, Value, Vector, as_vector
from jobdsl.values.arguments import as_str
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl import mail
else:
    mail = import_lazily("jobdsl.mail")


@builtin("httpClient::emailSmtpConfig")
def email_smtp_config(domain: str, host: str, port: int = 25) -> None:
    """Set the SMTP host and port for senders at domain. The setting is stored in the home, so jobs use it too."""
    mail.save_server(Home(get_context().home), domain, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


@builtin("httpClient::sendEmail")
def send_email(
    user_id: str, pwd: str, recipient: Value, subject: str = "", body: str = "", msg: str = ""
) -> Dictionary:
    """Send subject and body, or the raw message msg, to recipient through the server configured for userId."""
    context = get_context()
    start_time = time.monotonic()
    recipients = mail.parse_addresses([as_str(address, "recipient") for address in as_vector(recipient)])
    if not recipients:
        raise Error("recipient is empty: expected at least one recipient.")
    message = mail.parse_message(user_id, msg) if msg else mail.compose_message(user_id, recipients, subject, body)
    if context.session and context.session.is_rehearsal:
        context.log(f"A rehearsal sends no mail. To {', '.join(recipients)}: {message['Subject']}: {body}")
    else:
        home = Home(context.home)
        mail.send_message(
            message, user_id, recipients, mail.get_server(home, user_id, home.settings.smtp), user_id, pwd
        )
    response: dict[str, Value] = {
        "userId": user_id,
        "recipient": Vector.from_items(STRING, recipients),
        "responseCode": 250,
    }
    return Dictionary.from_fields(response | {"headers": "", "text": "", "elapsed": time.monotonic() - start_time})


@builtin
def get_env(name: str, default: str = "") -> str:
    """Return the environment variable name, or default if it is not set."""
    return os.environ.get(name, default)


@builtin(addition=True)
def get_secret(name: str) -> str:
    """Return the secret name from the environment or the home's private env file, keeping it out of stored source."""
    home = Home(get_context().home)
    if secret := os.environ.get(name) or home.read_secrets().get(name):
        return secret
    raise Error(f"There is no secret '{name}': it is neither in the environment nor in {home.env_file}.")
