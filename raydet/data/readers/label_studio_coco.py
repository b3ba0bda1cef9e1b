"""Label Studio's COCO export has a row for each region, so an object with a rectangle and an outline has several."""

import pickle
from dataclasses import replace

import numpy as np

from raydet.data.readers.paired_shapes import Shape, as_objects, share_that_lead_an_outline
from raydet.data.records import Blobs, Records


def with_one_row_per_object(records: Records) -> Records:
    """A rectangle's row gets its outlines as its mask, and their own rows are dropped."""
    objects = records.objects
    images = [[_shape(records, row) for row in records.rows(image)] for image in range(len(records))]
    is_imported = share_that_lead_an_outline(images) > 0.5
    extra = [objects.extra.item(row) for row in range(len(objects.label))]
    is_kept, area = np.ones(len(extra), bool), objects.area.copy()
    for image, drawn in enumerate(images):
        rows = {
            replace(shape, is_imported=is_imported): row for shape, row in zip(drawn, records.rows(image), strict=True)
        }
        for parts in as_objects(list(rows)):
            first, *outlines = (rows[part] for part in parts)
            if outlines:
                polygons = [polygon for row in outlines for polygon in records.annotation(row)["segmentation"]]
                extra[first] = pickle.dumps(objects.extra.fields(first) | {"segmentation": polygons})
                area[first] = area[outlines].sum()
                is_kept[outlines] = False
    return replace(records, objects=replace(objects, extra=Blobs.of(extra), area=area)).keep_objects(is_kept)


def _shape(records: Records, row: int) -> Shape:
    """A crowd or a painted mask gets a name of its own, so that it joins nothing."""
    mask = records.annotation(row).get("segmentation")
    may_join = records.objects.is_single(row) and not isinstance(mask, dict)
    name = records.classes[records.objects.label[row]] if may_join else f"row {row}"
    return Shape(name, records.objects.box[row].tolist(), mask)
