PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The test tools are installed uncompiled, which is quick only if what is imported stays compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example test lint release

example: $(VENV)/.installed
	$(BIN)/corpusmill run --config examples/example.toml
	$(BIN)/corpusmill verify out

test: $(VENV)/.installed-for-tests
	@# Three workers fill two cores, since many tests wait for servers.
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "not release$(if $(ALL),, and not integration)"

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict -p corpusmill

release:
	.ci/release

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-for-tests: pyproject.toml tests/requirements.txt tests/requirements-vocabularies.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --requirement tests/requirements.txt --editable '.[hf,transformers,torch,dask,s3,http,web]'
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/requirements-vocabularies.txt
	touch $@
