# make test-page   the page and the report in Chromium
.PHONY: test-page lint-page

# The browser's code is ES modules, which become one script by losing their import lines. So no two
# share a top-level name, and only main.js, which comes last, needs another's constants as it loads.
ASSETS := profiler/report/assets
assets = $(filter-out %/main.js,$(foreach folder,$(1),$(call find,$(ASSETS)/$(folder),$(2))))
BUNDLES := build/report/report.js build/report/page.js build/report/style.css

build/report/report.js: $(call assets,common report,*.js) $(ASSETS)/report/main.js
build/report/page.js: $(call assets,common report page,*.js) $(ASSETS)/page/main.js
build/report/style.css: $(call assets,common report page,*.css)
$(BUNDLES):
	@mkdir -p $(@D) && sed '/^import .*;$$/d; /^import {$$/,/^} from /d' $^ >$@

build/release/profiler/report/report.o build/asan/profiler/report/report.o: $(BUNDLES)

test-page: build/rankscope $(VENV)/installed
	scripts/install-packages browser
	$(VENV)/bin/pytest tests/page/check_*.py $(ARGS)

lint: lint-page
lint-page: | build/packages/lint
	tsc --project profiler/report
