"""The dashboard: one front end, in `static/`, served by the widget, `jobdsl ui` and the Jupyter server.

`api.py` lists the requests that the front end may send. This package imports `api/` and the packages below it, and
never `notebook/` or `cli/`.
"""
