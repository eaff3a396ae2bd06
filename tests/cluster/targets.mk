DATABASE ?= postgresql

.PHONY: test-cluster test-database bench-databases

# Several servers on PostgreSQL, MariaDB and Galera, and their failures. ONLY is a pytest -k expression.
test-cluster: .venv/ready
	$(BIN)/pytest -q -k "$(ONLY)" tests/cluster/promises.py tests/cluster/durability.py

# The whole suite and upstream's Placement suite, with every server on DATABASE: postgresql, mariadb or galera.
test-database: .venv/ready .peers/placement/ready
	$(BIN)/pytest -q -n 2 --database $(DATABASE)
	$(BIN)/pytest -q --database $(DATABASE) tests/conformance/judges.py -k own_suite

bench-databases: .venv/ready .peers/placement/ready
	$(BIN)/python -m benchmarks.databases .peers/fleets
