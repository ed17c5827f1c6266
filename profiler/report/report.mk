# The browser's code is ES modules, which become one script by losing their import lines: so each
# list names a module after those that it imports, and no two modules share a top-level name.
ASSETS := profiler/report/assets
REPORT_MODULES := $(patsubst %,$(ASSETS)/%.js,dom)

build/report/report.js: $(REPORT_MODULES)
build/report/page.js: $(REPORT_MODULES)
build/report/style.css: $(ASSETS)/base.css
build/report/report.js build/report/page.js build/report/style.css: profiler/report/report.mk
	@mkdir -p $(@D) && sed '/^import .*;$$/d' $(filter-out %.mk,$^) >$@

build/release/profiler/report/report.o build/asan/profiler/report/report.o: \
    build/report/report.js build/report/page.js build/report/style.css
