PYTHON ?= python3

.PHONY: demo test lint

demo: .venv-demo/ready
	.venv-demo/bin/uctk demo

test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv-demo/ready: PACKAGES = --editable .
.venv/ready: PACKAGES = --editable ".[train,ray,seg,yolo]" --group dev

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet uv
	$*/bin/uv pip install --quiet --compile-bytecode --python $* $(PACKAGES)
	touch $@
