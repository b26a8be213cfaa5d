"""Links from a notebook to the dashboard page of its Jupyter server."""

import os
from urllib.parse import urlencode

from jobdsl.home import Home

# The server sets it, and its kernels inherit it.
PAGE_VARIABLE = "JOBDSL_PAGE_URL"


def build_page_url(home: Home, **view: str) -> str:
    """Return the URL of the page for `home`, or of the `run` or `job` in `view`.

    Return "" if the server has no page.
    """
    page = os.environ.get(PAGE_VARIABLE)
    if not page:
        return ""
    query = {"home": str(home.path)}
    if view:
        query["view"] = urlencode(view)
    return f"{page}?{urlencode(query)}"
