"""Injects random faults into a working home, and checks the promises against records outside the store."""
