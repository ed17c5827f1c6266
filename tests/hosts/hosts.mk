# make test-hosts   two hosts made of network namespaces, joined by a real sshd; needs root
.PHONY: test-hosts
test-hosts: build/rankscope build/rankscope-mpi.so $(VENV)/installed
	scripts/install-packages hosts
	PATH="$$PATH:$(NSIGHT_FOLDER)" $(VENV)/bin/pytest tests/hosts/check_namespaces.py $(ARGS)
