PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Compiling modules as they are first used is much quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

# On the oldest libraries, a few tests of each package. Those of reading and loading run whole.
OLDEST_TESTS := tests/test_internals.py tests/data tests/trees tests/objectives \
	tests/tabular/test_columns.py tests/tabular/test_inputs.py tests/serving/test_requests.py \
	tests/cli/test_stores.py::test_images_recipes_checkpoints_and_weights \
	tests/tuning/test_table_search.py tests/graphs/test_boostify.py \
	tests/graphs/test_shared_head.py::test_a_hub_classifier_keeps_its_preprocessing_and_its_logits \
	tests/layers/test_residual_layers.py tests/models/test_online_boosting.py \
	tests/inspection/test_diagnostics.py tests/test_saved_models.py \
	tests/test_examples.py::test_notebook \
	tests/zoo/test_resnets.py::test_options_train_together_and_reload \
	tests/experiments/test_recipes.py::test_divergence_is_named \
	"tests/distribute/test_strategies.py::test_everything_trains_saves_and_exports_under_a_tpus_rules[resumed]"

.PHONY: quickstart test test-oldest test-slow lint wheel-check

quickstart: .venv/installed
	$(BIN)/boostres zoo run digits --export saved_models/digits
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python examples/call_export.py saved_models/digits

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal -k "not xla" $(OLDEST_TESTS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

wheel-check:
	PYTHON=$(PYTHON) bash .ci/check-wheel

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	PYTHON=$(PYTHON) bash .ci/install-oldest
	touch $@
