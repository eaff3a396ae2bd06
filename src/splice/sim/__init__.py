"""Simulated hardware beneath the real agent. It enforces the kernel's rules by its own code, and shares none."""
