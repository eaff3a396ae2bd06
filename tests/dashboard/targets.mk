.PHONY: test-dashboard

# Needs Chromium, on PATH or in SPLICE_CHROMIUM.
test-dashboard: .venv/ready
	$(BIN)/pytest -q tests/dashboard/in_chromium.py
