.PHONY: test-robustness

# Schemathesis, and every spoilt value in every place. EXAMPLES, PHASES and SEED go to Schemathesis.
test-robustness: .venv/ready
	SPOIL=all $(BIN)/pytest -q -s tests/robustness/schema.py tests/robustness/test_malformed.py tests/robustness/test_parsers.py
