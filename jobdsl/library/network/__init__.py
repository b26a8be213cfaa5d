"""The HTTP and mail built-ins of the httpClient plugin, and access to secrets."""
