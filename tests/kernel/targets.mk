.PHONY: test-kernel

# ARGS goes to pytest in the guest, as in ARGS='-k mdev'.
test-kernel: .venv/ready
	sh tests/kernel/setup.sh build/kernel
	$(BIN)/python -m pip install -q -r tests/kernel/requirements.txt
	$(BIN)/python -m tests.kernel.rig build/kernel $(ARGS)
