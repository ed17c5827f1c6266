.PHONY: bench-analysis

# Minutes, 200 MB of scratch files, and about 10 GB of memory for HolisticTraceAnalysis.
bench-analysis: build/rankscope $(VENV)/installed
	$(VENV)/bin/python tests/load/bench_analysis.py $(ARGS)
