"""The SQL engine. `plan/` builds a tree of operators from a statement, and `execute/` runs it in batches of rows.

The top-level modules evaluate expressions on a batch, for both. This package imports `syntax`, `storage`, `values` and
`compute`. It accesses the language only through the `Scope` passed with each statement.
"""
