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
# nnU-Net's networks, which the exporter is tested on. Their package would hold timm back.
.venv/ready: WITHOUT_DEPENDENCIES = dynamic-network-architectures

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet uv
	$*/bin/uv pip install --quiet --compile-bytecode --python $* $(PACKAGES)
	$(if $(WITHOUT_DEPENDENCIES),$*/bin/uv pip install --quiet --python $* --no-deps $(WITHOUT_DEPENDENCIES))
	touch $@
