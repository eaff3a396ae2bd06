"""Standalone guests: editing their domains, and carrying out the server's orders through libvirt."""
