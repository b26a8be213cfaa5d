"""The Python API: sessions, handles, job definitions, and the built-ins and command-line options for jobs.

Every front end uses it. It may import `host`, `scheduling` and the language, but no front end. `connection` is its
base, and `session` is the facade on top.
"""
