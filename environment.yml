# What comes from conda-forge: detectron2 is not on PyPI. `make` reads this file, and so does `conda env create`.
# Everything else comes from PyPI, at the versions in constraints.txt.
name: raydet
channels: [conda-forge]
dependencies:
  - python=3.12
  - detectron2 ==0.6 cpu*  # `make` takes the cuda* build where an NVIDIA driver answers, unless CUDA=no
  - pytorch=2.10
  - pip
