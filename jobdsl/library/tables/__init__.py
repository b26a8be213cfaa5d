"""Constructing, inspecting and modifying tables."""
