# ENV=path names an existing environment to use instead of .conda/.
ifneq ($(origin ENV),command line)
ENV := .conda
READY := $(ENV)/.ready
endif
PYTHON ?= python3

.PHONY: env demo test lint gpu-check
env: $(READY)

.conda/.ready: environment.yml setup.cfg
	$(PYTHON) -m venv .conda-bootstrap
	.conda-bootstrap/bin/python -m pip install --quiet py-rattler pyyaml
	.conda-bootstrap/bin/python tools/create_env.py environment.yml .conda
	rm -rf .conda-bootstrap
	touch $@

demo: env
	$(ENV)/bin/python -m selftrain_det demo

test: env
	$(ENV)/bin/python -m pytest

lint: env
	$(ENV)/bin/python -m ruff check .
	$(ENV)/bin/python -m ruff format --check .
	$(ENV)/bin/python -m mypy
	$(ENV)/bin/lint-imports

# DATASETS=path names a directory with coco/ and imagenet/train/. Without it, images are generated.
gpu-check: env
	$(ENV)/bin/python benchmarks/gpu_check.py $(DATASETS)
