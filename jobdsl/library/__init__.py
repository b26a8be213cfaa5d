"""The built-in functions, with one module per topic.

Each registers itself with `values.registry.builtin`. `broadcasting` extends a vector function to the other data forms.
`reference` generates docs/builtins.md, and the index that maps a function name to the module to import.

This package may import `lang` and the layers below it. It does not depend on jobs, whose built-ins are in `api`.
"""
