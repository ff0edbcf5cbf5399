# Processes many pairs of frames into $(OUT)/candidates.csv. Copy this file, or include it.
#
#   make -j MANIFEST=pairs.csv                  a table with columns ref and new
#   make -j NIGHTS=nights REFERENCES=refs       every FITS file under nights/
#   make -j NIGHTS=frames REFERENCES=ref.fits SERIES=1      one dia-series; REFERENCES may be auto
#   make slurm MANIFEST=pairs.csv SBATCH='--time=10 --mem=2G'
#   make pending                                list the unfinished targets
#
# A rerun builds only missing or outdated results. See dia-batch(1).

OUT ?= dia-out
# Options of dia-subtract, dia-detect and dia-classify, quoted as in a shell.
SUBTRACT ?=
DETECT ?=
CLASSIFY ?=
# A model from dia-train, instead of the bundled model.
MODEL ?=
# 1 keeps each pair's difference image.
KEEP ?=
# 1, or options of dia-series, to process the frames as one series.
SERIES ?=
# Options of sbatch and of dia-array, quoted as in a shell.
SBATCH ?=
ARRAY ?=

dia_goals := candidates slurm pending
.PHONY: $(dia_goals)
$(dia_goals): SHELL := bash
$(dia_goals): .SHELLFLAGS := -euo pipefail -c

# Settings are passed to the recipes in the environment, so the shell never interprets them.
# Make does not expand values from the command line or the environment either.
dia_settings := OUT MANIFEST NIGHTS REFERENCES SUBTRACT DETECT CLASSIFY MODEL KEEP SERIES SBATCH ARRAY
dia_text = $(if $(filter command environment,$(origin $1)),$(value $1),$($1))
$(foreach name,$(dia_settings),$(eval $(dia_goals): export DIA_$(name) = $$(call dia_text,$(name))))
unexport $(dia_settings)
$(dia_goals): MAKEOVERRIDES :=

dia_plan = dia-batch plan --output="$$DIA_OUT" $${DIA_MANIFEST:+--manifest="$$DIA_MANIFEST"} \
    $${DIA_NIGHTS:+--nights="$$DIA_NIGHTS"} $${DIA_REFERENCES:+--references="$$DIA_REFERENCES"} \
    --subtract="$$DIA_SUBTRACT" --detect="$$DIA_DETECT" --classify="$$DIA_CLASSIFY" \
    $${DIA_SERIES:+--series="$${DIA_SERIES\#1}"} \
    $${DIA_MODEL:+--model="$$DIA_MODEL"} $(if $(filter-out 0,$(KEEP)),--keep-differences)

# `$(dia_plan) -- COMMAND` holds the directory's lock from planning until COMMAND exits.
# Make runs a recursive recipe even with -n, so a dry run omits the planning.
dia_dry_run = $(findstring n,$(firstword -$(MAKEFLAGS)))

# With -j, each job has one thread, and the job count is limited to the core count.
candidates:
	@jobs='$(filter -j%,$(MAKEFLAGS))'; job_limit=; \
	if [ -n "$$jobs" ]; then \
	    cores=$$(dia-batch cores); export OMP_NUM_THREADS=1; \
	    if [ "$$jobs" = -j ] || [ "$${jobs#-j}" -gt "$$cores" ]; then job_limit=-j$$cores; fi; \
	fi; \
	$(if $(dia_dry_run),,$(dia_plan) --) \
	    $(MAKE) $$job_limit --keep-going --no-print-directory --directory="$$DIA_OUT" candidates.csv

slurm:
	@$(dia_plan) -- dia-array --output="$$DIA_OUT/slurm" --sbatch="$$DIA_SBATCH" \
	    --options="$$DIA_ARRAY" -- --directory="$$DIA_OUT"

pending:
	@dia-array --list -- --directory="$$DIA_OUT"
