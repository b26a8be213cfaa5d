"""Built-ins for files, stored tables, other databases and single-node cluster emulation. They wrap `storage`."""
