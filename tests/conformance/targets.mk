PEERS := .peers/placement
SEEDS ?= 0:200

.PHONY: test-conformance bench-placement

# Upstream's own suite, comparison with upstream and with brute force, and the OpenStack clients.
test-conformance: .venv/ready $(PEERS)/ready
	SEEDS=$(SEEDS) $(BIN)/pytest -q -n 2 --dist load tests/conformance/judges.py tests/conformance/clients.py

bench-placement: .venv/ready $(PEERS)/ready
	$(BIN)/python -m benchmarks.placement .peers/fleets

$(PEERS)/ready: tests/conformance/requirements.txt | $(PEER_PYTHON)
	$(realpath $(PEER_PYTHON)) -m venv --clear $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	$(PEERS)/bin/python -m pip install -q --upgrade --no-deps --target $(PEERS)/older python-openstackclient==9.0.1
	touch $@
