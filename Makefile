# `make` lists the targets. Each installs what this Debian or Ubuntu host lacks, through sudo where that needs root.

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help run build dist test test-all lint unit e2e lab soak fuzz cluster bench guest

export PATH := $(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH):/usr/sbin:/sbin
export CARGO_TARGET_DIR := $(or $(realpath target),$(CURDIR)/target)

# One profile for everything, so that the dependencies are compiled once.
CARGO_FLAGS := --release --locked --workspace

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/make \1\t\2/p' Makefile

run: install-run build ## Build, serve, and print how to connect. Takes DATA_DIR, LISTEN and CONFIG
	@exec scripts/run $(if $(DATA_DIR),--data-dir "$(DATA_DIR)") $(if $(LISTEN),--listen "$(LISTEN)") $(if $(CONFIG),--config "$(CONFIG)")

build: install-build ## Build target/release/hotbed
	cargo build $(CARGO_FLAGS)

dist: build ## Make a .deb and a tarball in target/dist
	scripts/dist

test: lint unit guest ## Run the four below, without the longest tests and most of the lab's
	scripts/suites

test-all: lint unit guest ## Run the four below whole, the last two side by side
	scripts/suites all

lint: install-test ## Check formats, lints and types
	cargo fmt --all --check
	scripts/lint
	cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings

# Compiled as the caller and run as root, which the tests of mounts and namespaces need.
unit: install-test ## Run the Rust tests
	cargo test $(CARGO_FLAGS) --config 'target."cfg(unix)".runner = ["$(CURDIR)/scripts/isolated"]'

e2e: guest ## Run the end-to-end tests, with the newest and the oldest Python SDK, and on a cluster
	scripts/e2e --durations 10
	E2E_SDK=oldest scripts/e2e -m sdk
	E2E_CLUSTER=1 scripts/e2e
	scripts/machine-root
	scripts/e2e tests/deploy

lab: guest ## Run the core tests on Firecracker and ublk, in an emulated host. ARGS picks others
	scripts/lab $(ARGS)

soak: guest ## Mix every operation for 30 minutes, under kill -9 of every process
	E2E_SOAK_S=$${E2E_SOAK_S:-1800} scripts/e2e -s tests/e2e/test_soak.py

fuzz: install-fuzz ## Fuzz the parsers under libFuzzer. ARGS is the seconds for each, and which
	scripts/fuzz $(ARGS)

cluster: guest ## Start a cluster in network namespaces, with a shell in it. ARGS is a command to run instead
	@scripts/cluster $(ARGS)

bench: install-bench build ## Run the benchmarks on new nodes, with a report in target/bench. ARGS picks one, as docs/loadtest.md lists them
	scripts/bench $(ARGS)

guest: install-test build
	scripts/prepare

install-%:
	@scripts/install $*
