.PHONY: bench-profiler

bench: bench-profiler

# Two measurements at once would spoil each other, so in `make bench` this one waits.
bench-profiler: build/rankscope $(BENCHMARKS) | $(if $(filter bench,$(MAKECMDGOALS)),bench-server)
	tests/load/bench_profiler.py --model '$(MODEL)'
