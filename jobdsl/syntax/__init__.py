"""Script syntax: the grammar, the post-lexer, the syntax tree and its printer, and errors with a source location.

The package may import `values` and the layers below it.
"""
