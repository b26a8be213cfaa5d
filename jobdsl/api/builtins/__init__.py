"""Built-ins that create, query and manage jobs and users. Each is a thin wrapper around the session."""
