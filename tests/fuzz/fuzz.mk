# make fuzz         every target for FUZZ_SECONDS each, on a corpus that is kept; or `make fuzz-jinja`
# make fuzz-short   every target briefly, from its seeds alone and with a fixed random seed
# An input that fails is left in build/fuzz/TARGET/. From there, `../bin/TARGET FILE` runs it again.
FUZZ_SECONDS ?= 300
FUZZ_SHORT_RUNS ?= 3000
FUZZ_TARGETS := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_JSON_TARGETS := request safetensors config tokenizer_file trace
FUZZ_SANITIZE := $(SANITIZE) -fsanitize=fuzzer-no-link
FUZZED_SOURCES := $(filter-out engine/backend/% server/api/% server/bench/% server/http/%,$(SOURCES))

.PHONY: fuzz fuzz-short $(FUZZ_TARGETS:%=fuzz-%) $(FUZZ_TARGETS:%=fuzz-short-%)

build/packages/fuzz: build/packages/test
	scripts/install-packages fuzz
	@touch $@

build/fuzz/%.o: %.c | build/packages/fuzz
	@mkdir -p $(@D) && echo 'CC $< (for fuzzing)'
	@clang $(LANGUAGE) $(FUZZ_SANITIZE) -MMD -MP -c $< -o $@

-include $(shell find build/fuzz -name '*.d' 2>/dev/null)

build/fuzz/librankscope.a: $(FUZZED_SOURCES:%.c=build/fuzz/%.o)

# Not position-independent: a recent kernel can place such a program where clang 14 keeps its heap.
$(FUZZ_JSON_TARGETS:%=build/fuzz/bin/%): build/fuzz/tests/fuzz/json_mutator.o
$(FUZZ_TARGETS:%=build/fuzz/bin/%): build/fuzz/bin/%: build/fuzz/tests/fuzz/fuzz_%.o \
        build/fuzz/tests/fuzz/support.o build/fuzz/librankscope.a
	@mkdir -p $(@D)
	@clang $(SANITIZE) -fsanitize=fuzzer -no-pie $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -o $@

build/fuzz/seeds/variables.json: tests/fuzz/make_seeds.py $(wildcard tests/support/*.py) \
                                 $(VENV)/installed
	@rm -rf $(@D) && PYTHONPATH=tests $(VENV)/bin/python $< $(@D)

# TARGET, CORPUS, OPTIONS
run_fuzzer = mkdir -p build/fuzz/$(1)/$(2) && cd build/fuzz/$(1) && \
    { ../bin/$(1) -max_len=16384 -timeout=60 $(3) $(2) ../seeds/$(1) >log 2>&1 || \
      { tail -n 60 log; exit 1; }; } && echo "$(1): $$(grep DONE log)"

fuzz: $(FUZZ_TARGETS:%=fuzz-%)
$(FUZZ_TARGETS:%=fuzz-%): fuzz-%: build/fuzz/bin/% build/fuzz/seeds/variables.json
	@$(call run_fuzzer,$*,corpus,-max_total_time=$(FUZZ_SECONDS))

fuzz-short: $(FUZZ_TARGETS:%=fuzz-short-%)
$(FUZZ_TARGETS:%=fuzz-short-%): fuzz-short-%: build/fuzz/bin/% build/fuzz/seeds/variables.json
	@rm -rf build/fuzz/$*/short
	@$(call run_fuzzer,$*,short,-seed=1 -runs=$(FUZZ_SHORT_RUNS))
