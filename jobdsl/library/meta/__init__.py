"""Built-ins that operate on metacode and on the session. They may import `lang` and the layers below it."""
