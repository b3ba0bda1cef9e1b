PYTHON := .env/bin/python
READY := .env/.ready
# A checkout of https://github.com/facebookresearch/detectron2, for `make test-main`.
DETECTRON2 ?= ../detectron2
# Where `make test-projects` keeps other people's sources, and the commits that it was run on.
PROJECTS ?= $(CURDIR)/.projects
SOURCES := facebookresearch/detectron2@02b5c4e xingyizhou/CenterNet2@bfc8b72 ShoufaChen/DiffusionDet@1efb36d \
	PeizeSun/SparseR-CNN@0e5028d hustvl/SparseInst@a899015 facebookresearch/Mask2Former@9b0651c \
	facebookresearch/omni3d@778bd02 facebookresearch/pytorch3d@9381c40 chensnathan/YOLOF@a44b7af \
	facebookresearch/CutLER@cca0a27 ucbdrive/few-shot-object-detection@148a039 facebookresearch/unbiased-teacher@6977c6f
# Where `make test-tools` installs the labelling tools' libraries.
TOOLS ?= $(CURDIR)/.rays/tools
BACKBONES := resnet18.tv_in1k mobilenetv4_conv_small.e2400_r224_in1k convnext_tiny.fb_in22k efficientnet_b0.ra_in1k \
	swin_tiny_patch4_window7_224.ms_in1k vit_small_patch14_dinov2.lvd142m
KUBERAY := v1.7.0
# For `make test-ray`.
RAYS ?= 2.52.0 2.56.0 newest
# A command that runs another with loopback only, for the targets that also download.
OFFLINE ?=

.PHONY: env demo weights docs reference test lint test-main test-install test-ray test-searchers test-tools test-cluster test-projects test-gpu bench-gpu

env: $(READY)

$(READY): environment.yml constraints.txt pyproject.toml
	python3 -m venv .bootstrap
	.bootstrap/bin/pip install --quiet --disable-pip-version-check py-rattler==0.30.0 PyYAML
	.bootstrap/bin/python tools/create_env.py .env
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
# conda-forge ships some packages without bytecode, and compiling it in every worker would triple start-up.
	-$(PYTHON) -W ignore -m compileall -qq -j 0 .env/lib/python3.12 raydet
	touch $@

demo: $(READY)
	.env/bin/raydet demo

# The presets' backbones, one of each other family and the tests' DETR, fetched ahead for a machine that will be offline.
# A test that lacks its weights skips, and says so.
weights: $(READY)
	-for name in $(BACKBONES); do .env/bin/hf download --quiet timm/$$name model.safetensors; done
	$(PYTHON) -c "import huggingface_hub as hub; hub.snapshot_download('facebook/detr-resnet-50', allow_patterns=['*.json', '*.safetensors'])"

# The manual, as a site with search that opens from the disk. A broken link or a page outside the contents fails it.
docs: $(READY)
	.env/bin/sphinx-build --quiet --fresh-env --nitpicky --fail-on-warning --doctree-dir build/doctrees docs site
	@echo "Open site/index.html"

reference: $(READY)
	$(PYTHON) docs/write_reference.py

# One process more than there are cores, since the one that has the Ray tests often waits.
test: $(READY)
ifdef ARGS
	$(PYTHON) -m pytest $(ARGS)
else
	$(PYTHON) -m pytest -m 'not slow' --numprocesses $$(($$(nproc) + 1)) --maxprocesses 5 --dist loadgroup
endif

lint: $(READY)
	.env/bin/ruff check .
	.env/bin/ruff format --check .
	.env/bin/mypy
	.env/bin/lint-imports

test-main: $(READY)
	test -d $(DETECTRON2) || git clone --depth 1 https://github.com/facebookresearch/detectron2 $(DETECTRON2)
	ln -sfn $(abspath $(DETECTRON2))/configs $(DETECTRON2)/detectron2/model_zoo/configs
	PYTHONPATH=$(abspath $(DETECTRON2)) $(PYTHON) -m pytest $(ARGS)

# Installs the wheel into new environments outside the checkout, and uses it there. Each takes about 6 GB.
test-install: $(READY)
	tests/install/check.sh pip python3.11 cluster
	tests/install/check.sh uv python3.13
	tests/install/check.sh git python3.12 torch==2.10.0

test-projects: $(READY)
	for source in $(SOURCES); do \
		repository=$${source%@*}; folder=$(PROJECTS)/$${repository#*/}; \
		test -d $$folder || { git clone --filter=blob:none https://github.com/$$repository $$folder \
			&& git -C $$folder checkout --quiet $${source#*@}; } || exit 1; \
	done
	RAYDET_PROJECTS=$(PROJECTS) $(PYTHON) -m pytest tests/projects $(ARGS)

# These two also run where there is no .env: make bench-gpu PYTHON=python3 READY=
test-gpu: $(READY)
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON) -m pytest -m gpu --numprocesses logical --maxprocesses 8 tests/engine tests/model $(ARGS)

bench-gpu: $(READY)
	$(PYTHON) benchmarks/throughput.py --workers 1 --rounds 1 $(ARGS)

# Each version of Ray gets a virtual environment, which takes all else from .env but grpcio: conda's crashes older Rays.
test-ray: $(READY)
	for version in $(RAYS); do \
		python=.rays/$$version/bin/python; pin===$$version; [ $$version != newest ] || pin=; \
		$(PYTHON) -m venv --system-site-packages .rays/$$version \
			&& $$python -m pip install --quiet --upgrade "ray[data,default,train,tune]$$pin" --editable . \
			&& $$python -m pip install --quiet --ignore-installed --no-deps grpcio==$$($(PYTHON) -c 'import grpc; print(grpc.__version__)') \
			&& $$python -c "import ray; print('Ray', ray.__version__)" \
			&& $(OFFLINE) $$python -m pytest -m on_each_ray $(ARGS) || exit 1; \
	done

# Tune's optional searchers, in a virtual environment that takes all else from .env. Ray 2.61 cannot use Ax 1.3.
# HEBO asks for a numpy older than raydet's, and works without it.
test-searchers: $(READY)
	$(PYTHON) -m venv --system-site-packages .rays/searchers
	.rays/searchers/bin/python -m pip install --quiet --constraint constraints.txt 'ax-platform<1.3' \
		'bayesian-optimization<2' ConfigSpace hpbandster hyperopt nevergrad zoopt catboost disjoint-set GPy pymoo
	.rays/searchers/bin/python -m pip install --quiet --no-deps HEBO==0.3.6
	$(OFFLINE) .rays/searchers/bin/python -m pytest tests/cluster/test_tune_contracts.py $(ARGS)

# The trip through CVAT's and Label Studio's libraries. They need an older OpenCV, so they get their own environment.
test-tools: $(READY)
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet datumaro==1.13.12 label-studio-sdk==2.1.2
	RAYDET_TOOLS=$(TOOLS) $(OFFLINE) $(PYTHON) -m pytest tests/laws/test_trip_through_tools.py $(ARGS)

# The slow tests, and then a head and two nodes in network namespaces, with a real S3 server.
# Needs root, iproute2, seaweedfs and BCCD. ARGS chooses among the scenarios of three_nodes.py.
test-cluster: $(READY) weights
	test -d $(PROJECTS)/kuberay \
		|| git clone --quiet --depth 1 --branch $(KUBERAY) https://github.com/ray-project/kuberay $(PROJECTS)/kuberay
	RAYDET_PROJECTS=$(PROJECTS) $(OFFLINE) $(PYTHON) -m pytest -m slow
	unshare --net --mount --pid --fork --kill-child --mount-proc $(PYTHON) benchmarks/three_nodes.py $(ARGS)
