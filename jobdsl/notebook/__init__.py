"""jobdsl in a notebook: the magics, their cards, and completion.

It imports `dashboard/`, `api/` and the packages below them, and never `cli/`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Implement `%load_ext jobdsl`: register the magics with `shell`, and display unread notifications."""
    from IPython.display import display

    from jobdsl.notebook.magics import register_magics
    from jobdsl.notebook.notification_card import build_notification_card

    register_magics(shell)
    if card := build_notification_card():
        display(card)
