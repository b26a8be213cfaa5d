"""Alert URLs. They contain tokens, so a record holds only a label, and the URL is in a private file.

An entry of the option `alert` is an email address, a URL, a URL's label, or `$NAME` for a variable in the home's
`env` file.
"""

import hashlib
import re
from collections.abc import Iterable

from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.home import Home, write_durably
from jobdsl.scheduling.records import Options

_LABEL_PATTERN = re.compile(r"[\w+.-]+://\*\*\*([0-9a-f]{16})")


def hash_url(url: str) -> str:
    """Return the hash that represents `url` as a notification's delivery target."""
    return hashlib.blake2b(url.encode(), digest_size=8).hexdigest()


def is_address(entry: str) -> bool:
    """Return whether `entry` is an email address."""
    return "://" not in entry and not entry.startswith("$")


def is_url(entry: str) -> bool:
    """Return whether `entry` is a URL, as opposed to the label of one."""
    return "://" in entry and not _LABEL_PATTERN.fullmatch(entry)


def redact_urls(options: Options) -> Options:
    """Return `options` with each alert URL replaced by its label."""
    if not any(map(is_url, options.alert)):
        return options
    labels = (
        f"{entry.partition('://')[0]}://***{hash_url(entry)}" if is_url(entry) else entry for entry in options.alert
    )
    return replace(options, alert=tuple(dict.fromkeys(labels)))


class AlertUrls:
    """The directory of a home that holds one file for each alert URL."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._directory = home.path / "alert-urls"

    def store_urls(self, options: Options) -> Options:
        """Save the alert URLs in `options`, and return the options with labels in their place."""
        for url in filter(is_url, options.alert):
            self._save(url)
        return redact_urls(options)

    def get_url(self, target: str) -> str | None:
        """Return the URL of `target`, or None if this home has not stored it."""
        try:
            return (self._directory / target).read_text(encoding="utf-8")
        except OSError:
            return None

    def delete_all_except(self, entries: Iterable[str]) -> None:
        """Delete every stored URL except those of `entries`, which are labels or targets."""
        targets = {entry.rpartition("***")[2] for entry in entries}
        for path in self._directory.glob("*"):
            if path.name not in targets:
                path.unlink()

    def find_errors(self, options: Options) -> list[str]:
        """Return an error message for each entry of `options.alert` that cannot be resolved."""
        messages = []
        for entry in options.alert:
            try:
                self._expand_entry(entry)
            except Error as error:
                messages.append(str(error))
        return messages

    def resolve(self, entry: str) -> str:
        """Return the email address that `entry` resolves to, or the target of its URL."""
        destination = self._expand_entry(entry)
        return self._save(destination) if is_url(destination) else destination

    def _expand_entry(self, entry: str) -> str:
        if entry.startswith("$"):
            value = self._home.read_secrets().get(entry[1:], "").strip()
            if not is_url(value) and "@" not in value:
                raise Error(f"The alert {entry} has no recipient: {self._home.env_file} has no such URL or address.")
            return value
        if not (label := _LABEL_PATTERN.fullmatch(entry)):
            return entry
        if (url := self.get_url(label[1])) is None:
            raise Error(f"The alert {entry} has no recipient: this home has not stored that URL. Pass the URL again.")
        return url

    def _save(self, url: str) -> str:
        target = hash_url(url)
        if self.get_url(target) != url:
            try:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                write_durably(self._directory / target, url.encode())
            except OSError as error:
                raise Error(f"Cannot save an alert's URL in {self._directory}: {error.strerror}.") from error
        return target
