.PHONY: test-models
test-models: build/rankscope $(VENV)/installed
	$(VENV)/bin/pytest tests/api/real_models.py $(ARGS)
