PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

PIP := $(BIN)/pip install --quiet
# By its local version: a plain torch is a CUDA build of several gigabytes.
CPU_TORCH := $(shell grep '^torch==' requirements.txt)$(if $(filter Linux,$(shell uname)),+cpu)
# The tests make network namespaces and run sshd.
PYTEST := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$(PATH)") $(BIN)/pytest
# Tests spend half their time waiting, so two run at once, each on its own lab.
LABS ?= 2
TEST_PACKAGES := binutils distro-info-data git procps rsync iproute2 iptables openssh-client openssh-server wireguard-go wireguard-tools qemu-system-x86

.PHONY: setup demo test test-quick test-long replay lint chaos bench test-gpu docs test-tools

setup: .venv/controller  ## Create .venv, with Ansible and the wiretrain command.

demo: setup  ## Train the GPT example on three lab hosts.
	scripts/need-packages openssh-client
	wiretrain lab up
	wiretrain run -i .lab/inventory
	@echo 'The lab is still up. `.venv/bin/wiretrain lab down` removes it.'

test: lint test-tools  ## Run the linters, and every layer of tests up to the journeys on the lab.
	$(PYTEST) --numprocesses=$(LABS) --dist=loadfile --no-loadscope-reorder $(TESTS)

test-quick: .venv/development  ## Run the unit tests and the simulation. Needs no root.
	pytest --numprocesses=2 tests/unit tests/simulation

test-long: test-tools  ## Run the tests that `make test` leaves out.
	$(PIP) -r requirements-long.txt
	$(PYTEST) --numprocesses=$(LABS) --dist=loadfile --no-loadscope-reorder -m long $(TESTS)

lint: .venv/development
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	ansible-lint </dev/null

chaos: test-tools  ## Simulate 100,000 schedules, strike a real job with 30 faults, and kill the controller in every task.
	pytest --numprocesses=2 -m chaos tests/simulation
	$(PYTEST) -m chaos -rP tests/fleet

replay: .venv/development  ## Print what happens in the simulated schedule SEED, of some KIND.
	python -m tests.simulation $(SEED) $(KIND)

bench: setup  ## Measure wiretrain on the lab beside a set-up made by hand. BENCH picks parts.
	scripts/need-packages binutils openssh-client rsync
	$(PIP) -r bench/requirements.txt
	PYTHONPATH=bench python -m wiretrain_bench $(BENCH)

test-gpu:  ## Train with NCCL on one GPU: in network namespaces, and with the whole product on the lab.
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA GPU, and this machine has none."; exit 1; }
	scripts/need-packages $(TEST_PACKAGES)
	test -e .venv-gpu || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet -r requirements.txt --editable . build pytest pytest-xdist uv
	$(subst $(BIN)/pytest,.venv-gpu/bin/pytest,$(PYTEST)) -m 'long or not long' tests/gpu

docs: setup  ## Write docs/variables.md from the argument specs.
	python scripts/variables_page.py >docs/variables.md

test-tools: .venv/development
	scripts/need-packages $(TEST_PACKAGES)

.venv/controller: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "wiretrain needs Python 3.11 or later. Name one: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m ensurepip --version >/dev/null 2>&1 || scripts/need-packages $(notdir $(PYTHON))-venv
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/development: .venv/controller requirements.txt requirements-dev.txt
	$(PIP) $(CPU_TORCH) || $(PIP) --index-url https://download.pytorch.org/whl/cpu $(CPU_TORCH)
	$(PIP) -r requirements-dev.txt
	touch $@
