PYTHON ?= python3
BIN := .venv/bin
SLURM := slurmctld slurmd slurm-client munge iproute2 libmariadb3

.PHONY: install demo test test-slow lint clusters

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rollout needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@$(BIN)/python -m compileall -q rollout workflows
	@touch $@

demo: install
	@$(BIN)/rollout demo

test: install
	$(BIN)/pytest -n 3 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest -n 3 --dist loadfile -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The servers and programs that the tests need. All but PostgreSQL and Kubernetes are Debian's, and need root.
clusters: install
	dpkg -s $(SLURM) >/dev/null 2>&1 || (apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends $(SLURM))
	command -v sqlite3 >/dev/null && command -v pgbouncer >/dev/null || (apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends sqlite3 pgbouncer)
	test -x /usr/lib/frr/bgpd || (apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends frr)
	command -v chromium >/dev/null || (apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)
	$(BIN)/python -m clusters
