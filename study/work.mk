# The study's targets, for Make and SLURM. Runs in the directory that study/plan.py prepared.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:

export PYTHONPATH := $(shell cat settings/root)
export OMP_NUM_THREADS := 1

ROUTES := Z B A S_sep S_3.5
PAIRS := $(patsubst %,pairs/%/status.csv,$(shell cat settings/pairs))
EPOCHS := $(patsubst %,epochs/%/status.csv,$(shell cat settings/epochs))
SIMULATED := $(if $(PAIRS),$(ROUTES:%=trials/simulated-%))
REAL := $(if $(EPOCHS),$(ROUTES:%=trials/real-%))
EXPERIMENTS := $(patsubst %,trials/experiment-%,$(shell cat settings/experiments))
POOLED := $(SIMULATED) $(REAL)
FIGURES := 2-significance 3-residuals 4-luminosity 5-f1-map 6-learning 7-importances \
    $(if $(PAIRS),8a-hosts 8b-fields)

.PHONY: all tasks
all: pairs.csv scores.csv $(FIGURES:%=figures/figure-%.png)

tasks:
	@sed 's|.*|pairs/&/status.csv|' settings/pairs; sed 's|.*|epochs/&/status.csv|' settings/epochs

# One process for each pair, from pixels to features. No image is written.
$(PAIRS): pairs/%/status.csv: settings/simulation.json
	@rm -rf $(@D)
	python -m study.simulated $*
$(EPOCHS): epochs/%/status.csv: settings/frames.json
	@rm -rf $(@D)
	python -m study.real $*

pairs.csv: settings/pairs settings/epochs $(PAIRS) $(EPOCHS)
	@python -m study.status

# A trial trains and scores the four classifiers. It writes scores.csv after its other tables.
$(SIMULATED:=/scores.csv) $(EXPERIMENTS:=/scores.csv): settings/pairs $(PAIRS)
$(REAL:=/scores.csv): $(EPOCHS)
trials/%/scores.csv: settings/training.json
	python -m study.trials $*

# $(call concatenate,FILES) writes their rows under one header, atomically.
concatenate = awk 'NR == 1 || FNR > 1' $1 > $@.part && mv $@.part $@
SCORED := $(POOLED:=/scores.csv) settings/pairs settings/epochs

scores.csv: $(SCORED)
	@$(call concatenate,$(addsuffix /scores.csv,$(or $(SIMULATED),$(REAL))))
ifneq ($(and $(PAIRS),$(EPOCHS)),)
all: scores-real.csv
scores-real.csv: $(SCORED)
	@$(call concatenate,$(REAL:=/scores.csv))
endif
importances.csv: $(SCORED)
	@$(call concatenate,$(POOLED:=/importances.csv))
# With too few pairs for 27 experiments, the pooled models are scored on each configuration.
configurations.csv: $(SCORED) $(EXPERIMENTS:=/scores.csv)
	@$(call concatenate,$(addsuffix /configurations.csv,$(REAL) $(or $(EXPERIMENTS),$(SIMULATED))))

outcomes = $(addsuffix /outcomes.csv,$(filter $1,$(POOLED)))
figures:
	@mkdir -p $@
$(FIGURES:%=figures/figure-%.png): $(SCORED) | figures

figures/figure-2-significance.png:
	dia-plot significance $(call outcomes,%-S_3.5) --panels dataset,method -o $@
figures/figure-3-residuals.png:
	dia-plot residuals $(call outcomes,%-Z %-B %-A) --panels dataset -o $@
figures/figure-4-luminosity.png:
	dia-plot luminosity $(call outcomes,%) --panels dataset -o $@
figures/figure-5-f1-map.png: configurations.csv
	dia-plot heatmap $< --rows dataset,new_seeing,exposure_time,aperture \
	    --columns method,classifier -o $@
figures/figure-6-learning.png: configurations.csv
	dia-plot learning $< -o $@
# Figures 7 and 8 show the combinations that the paper shows.
figures/figure-7-importances.png: importances.csv
	grep -E '^(dataset|simulated,A,rf|real,B,knn),' $< \
	    | dia-plot importances --panels dataset,method,classifier -o $@
figures/figure-8a-hosts.png:
	grep -E '^(dataset|simulated,A,rf),' trials/simulated-A/hosts.csv \
	    | dia-plot heatmap --value recall --rows transient_minus_host_mag \
	    --columns half_light_radii --title 'A with a random forest' -o $@
figures/figure-8b-fields.png:
	grep -E '^(dataset|simulated,A,rf),' trials/simulated-A/fields.csv \
	    | dia-plot heatmap --rows star_slope --columns star_density \
	    --title 'A with a random forest' -o $@
