# Needs Python 3.15 or newer and make. Each target installs what it needs, from constraints.txt.
PYTHON ?= python3
DEMO := .venv
TEST := .venv-test

.PHONY: demo test gpu benchmark pins

demo: $(DEMO)/ready
	$(DEMO)/bin/fieldfit run workflows/wind.yaml --cluster cluster_configs/local.yaml

test: $(TEST)/ready
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/lint-imports
	$(TEST)/bin/mypy --num-workers auto
	OMP_NUM_THREADS=1 $(TEST)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

gpu: $(TEST)/ready
	$(TEST)/bin/pytest -q -m gpu tests
	$(TEST)/bin/python benchmarks/sweeps.py rate --devices gpu cpu --scale 10 --timeout 30
	$(TEST)/bin/python benchmarks/gpu.py

benchmark: $(TEST)/ready
	$(TEST)/bin/python benchmarks/features.py

# CuPy's build follows the driver and the GPUs; CUDA=12 or CUDA=13 overrides that. The tests compile
# the CUDA kernels and check calls against CuPy, also where there is no GPU.
$(TEST)/ready: EXTRAS = [test]
$(TEST)/ready: DEFAULT_CUPY = $(if $(filter Linux,$(shell uname)),cuda13)
INSTALL = $*/bin/pip install --quiet --disable-pip-version-check -c constraints.txt -e

%/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$(INSTALL) ".$(EXTRAS)"
	extra=$(if $(CUDA),cuda$(CUDA),$$($*/bin/python -m fieldfit_kernels.driver)); \
		extra=$${extra:-$(DEFAULT_CUPY)}; [ -z "$$extra" ] || $(INSTALL) ".[$$extra]"
	touch $@

# Needs uv. CuPy's two builds need different cuda-bindings, so that one package is left unpinned,
# and the build for CUDA 12 takes the version of the build for CUDA 13.
pins:
	uv pip compile --quiet --upgrade --universal --python-version $$(cat .python-version) \
		--extra test --extra benchmark --extra cuda13 --no-emit-package cuda-bindings \
		--no-header --no-annotate pyproject.toml -o constraints.txt
	sed -n 's/^cupy-cuda13x/cupy-cuda12x/p' constraints.txt >> constraints.txt
