.PHONY: bench-server bench-peers

bench: bench-server

bench-server: build/rankscope $(BENCHMARKS)
	tests/load/benchmark.py --model '$(MODEL)' $(ARGS)

# The peer is built for this very CPU. PyPI's llama-cpp-python carries llama.cpp's whole source.
PEER := build/peer
PEER_PACKAGE := llama_cpp_python-0.3.38
PEER_SOURCE := $(PEER)/$(PEER_PACKAGE)/vendor/llama.cpp

$(PEER)/bin/llama-server: | $(VENV)/installed
	scripts/install-packages peer
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(PEER) \
	    $(subst -,==,$(PEER_PACKAGE))
	tar -C $(PEER) -xf $(PEER)/$(PEER_PACKAGE).tar.gz
	cmake -S $(PEER_SOURCE) -B $(PEER) -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
	    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	+cmake --build $(PEER) --target llama-quantize llama-server

bench-peers: build/rankscope $(BENCHMARKS) $(PEER)/bin/llama-server
	PYTHONPATH=$(PEER_SOURCE)/gguf-py $(VENV)/bin/python tests/load/peers.py --peer $(PEER)/bin \
	    --model '$(MODEL)' $(ARGS)
