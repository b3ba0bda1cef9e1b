"""Takes files through Datumaro, which CVAT imports and exports with, and through Label Studio's SDK.

It runs in their own environment, without raydet: `python labelling_tools.py TRIPS.json`. Each trip is the name of a
function below and its arguments. A trip that fails leaves its traceback in `<out>.error`.
"""

import json
import sys
import traceback
from pathlib import Path

import datumaro
import numpy as np
from label_studio_sdk.converter import Converter, brush
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from label_studio_sdk.label_interface import LabelInterface

_EVERY_SHAPE_HAS = ("occluded", "rotation")  # in CVAT


def through_datumaro(source, source_format, out, out_format, cvat_labels=None):
    """With `cvat_labels`, attributes are kept as by a CVAT task that has those labels: only the declared ones."""
    dataset = datumaro.Dataset.import_from(source, source_format)
    if cvat_labels:
        declared = {
            own["name"]: [item["name"] for item in own["attributes"]]
            for own in json.loads(Path(cvat_labels).read_text())
        }
        classes = dataset.categories()[datumaro.AnnotationType.label]
        items = list(dataset)
        for item in items:
            for shape in item.annotations:
                wanted = [*declared[classes[shape.label].name], *_EVERY_SHAPE_HAS]
                shape.attributes = {"occluded": False} | {
                    key: value for key, value in shape.attributes.items() if key in wanted
                }
        dataset = datumaro.Dataset.from_iterable(items, categories=dataset.categories())
    options = {"allow_undeclared_attrs": True} if out_format == "cvat" else {}
    dataset.export(out, out_format, save_media=False, **options)


def through_label_studio(tasks, interface, out, out_formats=()):
    """Validates the tasks, submits each prediction as it is, and exports: as JSON, and in `out_formats`."""
    config = Path(interface).read_text()
    checker = LabelInterface(config)
    checker.validate()
    content = json.loads(Path(tasks).read_text())
    painted = []
    for number, task in enumerate(content, 1):
        for version in (*task.get("annotations", ()), *task.get("predictions", ())):
            for region in version["result"]:
                assert not (errors := checker.validate_region(region, return_errors=True)), errors
        for prediction in task.get("predictions", ()):
            assert not prediction["result"] or checker.validate_prediction(prediction), prediction
        submitted = (task.get("predictions") or task["annotations"])[0]["result"]
        for region in submitted:
            if "rle" in region["value"]:  # the brush packs a mask anew when it is touched
                values = brush.decode_rle(region["value"]["rle"])
                painted.append(int(np.count_nonzero(values[3::4])))
                region["value"]["rle"] = brush.encode_rle(values)
        task |= {
            "id": number,
            "annotations": [{"id": number, "result": submitted, "completed_by": 1}],
            "predictions": [number],
        }
    Path(out).mkdir(parents=True)
    export = Path(out, "export.json")
    export.write_text(json.dumps(content))
    Path(out, "painted.txt").write_text(json.dumps(painted))
    for kind in out_formats:
        converter = Converter(config, project_dir=None, download_resources=False)
        converter.convert(str(export), str(Path(out, kind)), kind, is_dir=False)


def coco_into_label_studio(source, out):
    convert_coco_to_ls(source, out)


if __name__ == "__main__":
    for name, arguments in json.loads(Path(sys.argv[1]).read_text()):
        try:
            globals()[name](**arguments)
        except Exception:
            Path(f"{arguments['out']}.error").write_text(traceback.format_exc())
