.PHONY: test-packaging

# Installs Splice outside the checkout, from a wheel and from a git URL. PYTHONS names further interpreters to try.
# Also runs the distribution splice-nova with Nova on Python 3.11.
test-packaging: .venv/ready | .peers/python3.11
	PYTHONS="$(PYTHONS)" $(BIN)/pytest -q tests/packaging/installs.py $(ARGS)
