"""The `category_id` that each class has in what raydet writes."""

from collections.abc import Sequence

ClassId = int | str


def unique_ids(wanted: Sequence[ClassId | None]) -> list[ClassId]:
    """Each class's id from the user's files, or its label where it has none. Where that is taken, the next free one."""
    spare = max([len(wanted) - 1, *(class_id for class_id in wanted if isinstance(class_id, int))]) + 1
    from_files = set(wanted)
    ids: dict[ClassId, None] = {}
    for label, class_id in enumerate(wanted):
        if class_id is None and label not in from_files:
            class_id = label
        if class_id is None or class_id in ids:
            class_id = spare
            spare += 1
        ids[class_id] = None
    return list(ids)
