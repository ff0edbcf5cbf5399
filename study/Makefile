# The study of Sánchez et al. (2019); see docs/study.md. From the top of the repository:
#
#   make -j2 study PAIRS=27 OUT=build/study
#   make -j2 study PAIRS=540 OUT=build/study FRAMES=my-frames
#   make study PAIRS=5400 OUT=/scratch/study SLURM=1 SBATCH='--time=60 --mem=2G'
#
# A repeated run builds only missing or outdated targets.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c

OUT ?= build/study
# Points of Table 1 to simulate, and the frame size in pixels.
PAIRS ?= 27
SIZE ?= 512
# A directory of real frames. STACK=1 co-adds each subdirectory as one epoch. CATALOG is
# the calibration catalog. Each epoch is the new frame in REALISATIONS subtractions.
FRAMES ?=
STACK ?=
CATALOG ?=
REALISATIONS ?= 10
# Trees in the random forest (800 in the paper), and the maximum number of training rows.
TREES ?= 200
ROWS ?= 3000
# SLURM=1 submits a job array, with these options of sbatch and of dia-array.
SLURM ?=
SBATCH ?=
ARRAY ?=

# Settings are passed through the environment, so that the shell does not interpret file names.
settings := OUT PAIRS SIZE FRAMES CATALOG REALISATIONS TREES ROWS SBATCH ARRAY
text = $(if $(filter command environment,$(origin $1)),$(value $1),$($1))
$(foreach name,$(settings),$(eval export STUDY_$(name) = $$(call text,$(name))))
unexport $(settings)
MAKEOVERRIDES :=
work := --directory="$$STUDY_OUT" --file="$$PWD/study/work.mk"

.PHONY: study plan
study: plan
ifeq ($(filter-out 0,$(SLURM)),)
	@jobs='$(filter -j%,$(MAKEFLAGS))'; \
	$(MAKE) $$([ "$$jobs" != -j ] || echo "-j$$(dia-batch cores)") --no-print-directory $(work)
else
	@dia-array --output="$$STUDY_OUT/slurm" --sbatch="$$STUDY_SBATCH" --options="$$STUDY_ARRAY" -- $(work)
endif

plan:
	@python -m study.plan --output="$$STUDY_OUT" --pairs="$$STUDY_PAIRS" --size="$$STUDY_SIZE" \
	    --realisations="$$STUDY_REALISATIONS" --rows="$$STUDY_ROWS" \
	    --trees="$$STUDY_TREES" $${STUDY_FRAMES:+--frames="$$STUDY_FRAMES"} \
	    $${STUDY_CATALOG:+--catalog="$$STUDY_CATALOG"} $(if $(filter-out 0,$(STACK)),--stack)
