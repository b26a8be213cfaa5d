"""Rendering of tables and values for cards, the dashboard, mail and the terminal."""
