PYTHON := .env/bin/python
READY := .env/.ready
# A checkout of https://github.com/facebookresearch/detectron2, for `make test-main`.
DETECTRON2 ?= ../detectron2
HEADERS := $(CURDIR)/.env/include

.PHONY: env demo weights test lint test-main test-cluster

env: $(READY)

$(READY): environment.yml constraints.txt pyproject.toml
	python3 -m venv .bootstrap
	.bootstrap/bin/pip install --quiet --disable-pip-version-check py-rattler==0.30.0 PyYAML
	.bootstrap/bin/python tools/create_env.py .env
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
# conda-forge ships some packages without bytecode, and compiling it in every worker would triple start-up.
	-$(PYTHON) -W ignore -m compileall -qq -j 0 .env/lib/python3.12
	touch $@

demo: $(READY)
	.env/bin/raydet demo

# The presets' backbone, fetched ahead for a machine that will be offline.
weights: $(READY)
	$(PYTHON) -c "import timm; timm.create_model('resnet18.a1_in1k', pretrained=True)"

test: $(READY)
	$(PYTHON) -m pytest $(ARGS)

lint: $(READY)
	.env/bin/ruff check .
	.env/bin/ruff format --check .
	.env/bin/mypy
	.env/bin/lint-imports

test-main: $(READY)
	test -d $(DETECTRON2) || git clone --depth 1 https://github.com/facebookresearch/detectron2 $(DETECTRON2)
	$(PYTHON) -m venv --system-site-packages .env-main
	CC=gcc CXX=g++ CPATH=$(HEADERS):$(HEADERS)/torch/csrc/api/include LIBRARY_PATH=$(CURDIR)/.env/lib \
		.env-main/bin/python -m pip install --quiet --no-build-isolation --no-deps --ignore-installed $(DETECTRON2)
	.env-main/bin/python -m pytest $(ARGS)

# A head and two nodes in network namespaces, with a real S3 server. Needs root, iproute2 and seaweedfs.
test-cluster: $(READY)
	unshare --net --mount --pid --fork --kill-child --mount-proc $(PYTHON) benchmarks/three_nodes.py
