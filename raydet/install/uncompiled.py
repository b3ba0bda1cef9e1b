"""Stands in for detectron2's compiled part, `detectron2._C`. raydet copies this file there."""

HOW_TO_GET_IT = (
    "This detectron2 has no compiled part.\n"
    "Deformable convolutions, RRPN, RROIHeads and detectron2's own COCOEvaluator need it.\n"
    "Install it with `conda install -c conda-forge detectron2`, or run `pip uninstall detectron2` and build it:\n"
    "  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2"
)


def __getattr__(name: str) -> None:
    raise AttributeError(f"detectron2._C.{name} is missing. {HOW_TO_GET_IT}")
