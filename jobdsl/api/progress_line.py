"""Draws a run's progress bar between the lines of a followed log."""


class ProgressLine:
    """Produces the text that redraws the bar on the current line of a terminal or of a notebook's output."""

    def __init__(self) -> None:
        self._text = ""

    def draw(self, stored_line: bytes | None) -> str:
        """Return the text that replaces the bar by `stored_line` without its timestamp, or "" if it is unchanged."""
        text = (stored_line or b"").decode(errors="replace").split(" ", 2)[-1]
        if not text:
            return self.erase()
        if text == self._text:
            return ""
        width = len(self._text)
        self._text = text
        return f"\r{text:<{width}}"

    def erase(self) -> str:
        """Return the text that erases the bar, or "" if there is none."""
        width = len(self._text)
        self._text = ""
        return f"\r{' ' * width}\r" if width else ""
