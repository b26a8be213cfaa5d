"""Tables in other databases, through ODBC or MySQL's protocol. The drivers are optional, and imported on first use."""
