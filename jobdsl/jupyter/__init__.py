"""The Jupyter server extension. It is a front end, and may import `dashboard`, `api` and the packages below them."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    return [{"module": "jobdsl.jupyter.extension"}]
