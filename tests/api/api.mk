.PHONY: options-page
options-page: build/rankscope $(VENV)/installed
	PYTHONPATH=tests $(VENV)/bin/python -m support.options_page
