"""Stored (dfs://) and shared tables, in Delta Lake format. It may import `values`, `home` and `storage.files`.

`table` is the interface for scripts and queries, which `database` and `shared` subclass. Below them, `delta` commits,
`transactions` reads and writes the files of one version, and `partitions` maps rows to partitions.
"""
