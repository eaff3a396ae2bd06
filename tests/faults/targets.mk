.PHONY: test-faults test-faults-short

FAULTS := $(BIN)/python -m tests.faults.run

# ARGS goes to the run, as in ARGS='--database postgresql --seed 2'.
test-faults: .venv/ready
	$(FAULTS) $(ARGS)

# Each kind of fault once, and then each planted bug.
test-faults-short: .venv/ready
	$(FAULTS) --database postgresql --hosts 12 --operations 3000 --faults 18 --longest 1.5 --life 0.2
	for bug in twice dirty lost stale leaked; do \
	    $(FAULTS) --database sqlite --hosts 2 --operations 1200 --faults 0 --life 0.02 --bug $$bug || exit; done
	$(FAULTS) --database postgresql --hosts 2 --operations 3000 --faults 15 --only cut_server_commits --longest 2 \
	    --life 0.02 --bug doubt
