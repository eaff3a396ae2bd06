"""Standalone guests: flavors, their translation, instances and ports."""
