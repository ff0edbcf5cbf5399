# Rules for one series, in local and SLURM runs. `dia-batch plan` generates this directory.
# Each shard records some of the epochs; the last step finds them all recorded.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-builtin-rules
.ONESHELL:

SHARDS := $(addprefix shards/,$(shell cat settings/keys))
RUN_SERIES = directory=$$PWD; source settings/series.sh; source settings/folder.sh; \
    dia-series --output="$$directory"

.PHONY: all tasks candidates.csv
all:
	@dia-batch lock --output . -- $(MAKE) --no-print-directory candidates.csv

tasks:
	@printf '%s\n' $(SHARDS)

# The report is written last, so it exists only if every table is complete.
candidates.csv: report.html
report.html: $(SHARDS)
	@$(RUN_SERIES) "$${series[@]}"

$(SHARDS): shards/%: settings/series.sh Makefile
	@echo 'subtracting shard $* of $(words $(SHARDS))'
	($(RUN_SERIES) --shard=$*/$(words $(SHARDS)) "$${series[@]}")
	mkdir -p shards
	touch $@
