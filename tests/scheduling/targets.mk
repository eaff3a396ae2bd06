# make bench-packing TRACE=folder
bench-packing: .venv/ready
	$(BIN)/python -m benchmarks.packing $(TRACE)
