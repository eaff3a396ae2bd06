"""Hosts, devices, profiles and ARQs. Operations run inside `Store.write`, and take the state as `tx`."""
