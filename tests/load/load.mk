.PHONY: bench-server

bench: bench-server

bench-server: build/rankscope $(BENCHMARKS)
	tests/load/benchmark.py --model '$(MODEL)' $(ARGS)
