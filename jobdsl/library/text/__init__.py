"""String functions: searching, manipulation, formatting, hashing and JSON."""
