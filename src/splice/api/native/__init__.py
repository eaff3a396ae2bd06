"""The native API under /v1. Its messages are in `splice.protocol`."""
