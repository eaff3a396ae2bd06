"""The server process: its settings, and putting the parts together."""
