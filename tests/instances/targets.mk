.PHONY: test-firmware

# Boots SeaBIOS and OVMF under TCG. ARGS goes to pytest, as in ARGS='-k eight'.
test-firmware: .venv/ready
	$(BIN)/python -m pip install -q -r tests/kernel/requirements.txt
	$(BIN)/pytest -q tests/instances/firmware.py $(ARGS)
