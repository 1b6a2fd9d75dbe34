PYTHON ?= python3
BIN := .venv/bin
INSTALL := bash .ci/install .venv --constraint constraints.txt
export PYTHON
# Nothing is compiled at install, so Python must keep what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

# The oldest libraries get a few tests of each package, and all those of reading and loading.
OLDEST_TESTS := \
	tests/cli/test_stores.py::test_images_recipes_checkpoints_and_weights \
	tests/data \
	tests/distribute/test_iterators.py \
	tests/distribute/test_tpu_rules.py::test_a_saved_grownet_grows_on_from_a_stream \
	tests/experiments/test_recipes.py::test_divergence_is_named \
	tests/graphs/test_boostify.py \
	tests/graphs/test_shared_head.py::test_a_hub_classifier_keeps_its_preprocessing_and_its_logits \
	tests/inspection/test_diagnostics.py \
	tests/layers/test_residual_layers.py \
	tests/models/test_online_boosting.py \
	tests/objectives \
	tests/serving/test_requests.py \
	tests/tabular/test_blend.py::test_trees_get_the_weight_on_narrow_stripes \
	tests/tabular/test_columns.py \
	tests/tabular/test_inputs.py \
	tests/test_examples.py::test_notebook \
	tests/test_internals.py \
	tests/test_saved_models.py \
	tests/trees \
	tests/tuning/test_table_search.py::test_seed_0_decides_the_search \
	tests/zoo/test_resnets.py::test_options_train_together_and_reload

.PHONY: quickstart test test-oldest test-slow lint docs gpu-check wheel-check

quickstart: .venv/installed
	$(BIN)/boostres zoo run digits --export saved_models/digits
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python examples/call_export.py saved_models/digits

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal -m "oldest or not slow" -k "not xla" \
		$(OLDEST_TESTS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: .venv/installed-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

# CUDA's libraries are several gigabytes, so they are installed only where there is a driver.
HAS_GPU := $(shell command -v nvidia-smi)
ifeq ($(KERAS_BACKEND),jax)
gpu-check: .venv/installed-jax$(if $(HAS_GPU),-gpu)
else
gpu-check: .venv/installed$(if $(HAS_GPU),-gpu)
endif
gpu-check:
	$(BIN)/python benchmarks/gpu_check.py $(OPTIONS)

wheel-check:
	bash .ci/check-wheel

.venv/installed: pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	bash .ci/install-oldest
	touch $@
