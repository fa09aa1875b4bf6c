PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
READY := .venv/.installed
NEWEST := .venv-newest
LEROBOT := .venv-lerobot
NEWEST_TESTS := tests/test_newest.py tests/evaluation/test_cuda.py \
	$(addprefix tests/envs/test_,falls.py robot.py robot_terms.py snapshots.py tracking.py vector.py) \
	$(addprefix tests/envs/test_,layouts.py published_robots.py) \
	$(addprefix tests/threats/test_,latency.py mechanics.py terrain.py) \
	$(addprefix tests/formats/test_,onnx_gradients.py onnx_operators.py) \
	-k 'not (restored and metaworld)'
LEROBOT_TESTS := tests/test_tutorials.py tests/cli/test_lerobot_init.py \
	tests/formats/test_lerobot.py -k lerobot

# Without bytecode, each pytest process that a test starts rewrites its plugins' assertions again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gate test test-slow test-newest test-lerobot schemas renderer

gate: $(READY) renderer
	$(BIN)/pytest robustness_tests/ -n $(WORKERS) $(ARGS)

test: $(READY) renderer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest tests -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

test-slow: $(READY) renderer
	$(BIN)/pytest tests -n $(WORKERS) --dist worksteal -m slow $(ARGS)

# What a user gets today: no constraints, and every package upgraded on each run. uv installs it,
# since torch's default build is several gigabytes.
test-newest: $(NEWEST)/bin/uv renderer
	$(NEWEST)/bin/uv pip install --quiet --python $(NEWEST) --upgrade \
		-e '.[dmc,mujoco,onnx]' onnxscript pytest-xdist torchvision
	$(NEWEST)/bin/pytest $(NEWEST_TESTS) -n $(WORKERS) --dist worksteal $(ARGS)
	$(MAKE) test-lerobot

# LeRobot caps torch, and Meta-World caps MuJoCo, so they stay out of the newest packages' way.
test-lerobot: $(NEWEST)/bin/uv renderer
	$(NEWEST)/bin/uv venv --quiet --allow-existing --python $(NEWEST)/bin/python $(LEROBOT)
	$(NEWEST)/bin/uv pip install --quiet --python $(LEROBOT) --upgrade \
		-e '.[lerobot,metaworld,pusht]' 'lerobot[smolvla]' pytest-xdist
	$(LEROBOT)/bin/python -c 'import lerobot.policies, gym_pusht'  # or the tests would skip
	OMP_NUM_THREADS=1 $(LEROBOT)/bin/pytest $(LEROBOT_TESTS) -n $(WORKERS) --dist worksteal $(ARGS)

schemas: $(READY)
	for kind in thresholds victim results; do $(BIN)/robustgate schema $$kind > schema/$$kind.json; done
	$(BIN)/python scripts/write_reference.py > docs/reference.md

renderer:
	@scripts/ensure-egl

# stable-worldmodel comes without its dependencies: its models need few of them, and torchvision
# breaks beside some builds of torch.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --quiet -c constraints.txt --no-deps stable-worldmodel
	touch $@

$(NEWEST)/bin/uv:
	python="$$(scripts/find-python 3.12)" && "$$python" -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet uv
