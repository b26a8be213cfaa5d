"""Matrix construction, label indexing and linear algebra."""
