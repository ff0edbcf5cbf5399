# Per-pair rules for local and SLURM runs. `dia-batch plan` generates this directory.
# File names are shell-quoted in the .sh files; Make handles only the pair keys.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-builtin-rules
.ONESHELL:
.DELETE_ON_ERROR:

PAIR_DIRECTORIES := $(addprefix pairs/,$(shell cat settings/keys))
FEATURES := $(PAIR_DIRECTORIES:=/features.csv)
CLASSIFIED := $(PAIR_DIRECTORIES:=/candidates.csv)

.PHONY: all
all:
	@dia-batch lock --output . -- $(MAKE) --no-print-directory candidates.csv

candidates.csv: settings/pairs.json $(CLASSIFIED)
	@dia-batch merge --output .

.PHONY: tasks
tasks:
	@sed 's|.*|pairs/&/candidates.csv|' settings/keys

# A pair that fails leaves an empty table and a file `failed`, with its exit status and cause.
# settings/keep.sh is not a prerequisite: it does not affect the tables. An existing difference is
# replaced even without KEEP, and deleted only if the subtraction fails.
$(FEATURES): %/features.csv: %/frames.sh settings/detect.sh Makefile
	@echo 'subtracting $(notdir $*)'
	pair_directory=$$PWD/$*
	difference=$$pair_directory/difference.fits
	partial_file=$$pair_directory/$$HOSTNAME-$$$$.part
	source $*/frames.sh
	source settings/detect.sh
	source settings/keep.sh
	source settings/folder.sh
	rm -f "$$pair_directory"/{features.csv,failed,*.part,.dia-*.part}
	trap 'rm -f "$$partial_file"' EXIT
	subtract_pair() {
	    if [ -z "$$keep" ] && [ ! -e "$$difference" ]; then dia-subtract "$$@"; return; fi
	    dia-subtract -o "$$difference" "$$@" && cat "$$difference"
	}
	if { subtract_pair "$${subtract[@]}" "$${frames[@]}" | dia-detect "$${detect[@]}" | dia-features; } \
	    > "$$partial_file" 2> "$$pair_directory/log"
	then :
	else
	    statuses=("$${PIPESTATUS[@]}")
	    stages=(dia-subtract dia-detect dia-features)
	    for stage in 0 1 2; do
	        status=$${statuses[stage]}
	        case $$status in 0 | 141) ;; *) break ;; esac
	    done
	    # A missing command or an external signal is not a failure of the pair.
	    case $$status in 126 | 127 | 129 | 130 | 137 | 143) cat "$$pair_directory/log" >&2; exit "$$status" ;; esac
	    if [ "$$stage" = 0 ]; then rm -f "$$difference"; fi
	    cause=$$(grep -a "^$${stages[stage]}: " "$$pair_directory/log" | tail -n 1) ||
	        cause="$${stages[stage]}: crashed with status $$status; see $*/log"
	    printf '%s %s\n' "$$status" "$$cause" > "$$pair_directory/failed"
	    : > "$$partial_file"
	fi
	mv "$$partial_file" "$$pair_directory/features.csv"

$(CLASSIFIED): %/candidates.csv: %/features.csv settings/classify.sh
	@if [ ! -s $< ]; then : > $@; exit; fi
	echo 'classifying $(notdir $*)'
	pair_directory=$$PWD/$*
	source settings/classify.sh
	source settings/folder.sh
	dia-classify "$${classify[@]}" -o "$$pair_directory/candidates.csv" "$$pair_directory/features.csv"
