.PHONY: test-guides

# Runs the commands that the manual shows. ARGS goes to pytest.
test-guides: .venv/ready
	$(BIN)/pytest -q tests/guides/run_guides.py $(ARGS)
