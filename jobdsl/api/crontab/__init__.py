"""Imports a user's crontab. `parser` reads the format, `names` names the jobs, and `importer` defines them."""
