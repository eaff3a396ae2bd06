"""Pure: from a request and a snapshot to candidates, their order, and the reason for none."""
