SERVICES := .peers/openstack/venv

.PHONY: test-openstack bench-accelerator

# Against real Nova, Neutron, Keystone, Glance, Placement and Cyborg. ARGS goes to pytest, as in ARGS="-m brief".
test-openstack: .venv/ready $(SERVICES)/ready
	WITH_OPENSTACK=1 $(BIN)/pytest -v --tb=short tests/openstack $(ARGS)

bench-accelerator: .venv/ready $(SERVICES)/ready
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

$(SERVICES)/installed: tests/openstack/requirements.txt | $(PEER_PYTHON)
	$(realpath $(PEER_PYTHON)) -m venv --clear $(SERVICES)
	$(SERVICES)/bin/python -m pip install -q --no-deps --no-compile -r $<
	touch $@

$(SERVICES)/ready: $(SERVICES)/installed plugins/nova/pyproject.toml plugins/nova/src/splice/nova.py
	$(SERVICES)/bin/python -m pip install -q ./plugins/nova
	touch $@
