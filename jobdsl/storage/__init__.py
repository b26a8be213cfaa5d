"""External storage: `files` for text and Parquet, `tables` for Delta Lake, `connectors` for other databases.

It may import `values`, `home` and the packages below those. It does not depend on queries or jobs.
"""
