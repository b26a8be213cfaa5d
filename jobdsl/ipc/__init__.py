"""Inter-process communication: message framing, at-fork hooks and daemonizing."""
