"""What `iscrowd` means on a painted mask: a crowd, as in COCO, or only that the mask is RLE, as some tools have it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raydet.data.marks import CROWD, has_flag

_COCOS_OWN = re.compile(r"cocodataset|mscoco|COCO 20\d\d")
_SUPERVISIONS_SUPERCATEGORY = "common-objects"
_FEWEST_BESIDE_A_CROWD = 10  # COCO outlined about a dozen objects, and then painted the rest of the class as one crowd


@dataclass(frozen=True)
class RleAnnotation:
    """An annotation whose mask is RLE."""

    row: int
    image: int
    label: int
    is_flagged: bool
    attributes: Any

    @property
    def is_crowd_in_cvat(self) -> bool:
        """A project there may have an attribute for real crowds."""
        return has_flag(self.attributes, "is_crowd") or has_flag(self.attributes, CROWD)


def meaning_of_the_flag(
    painted: Sequence[RleAnnotation], single_objects: Sequence[int], info: Any, categories: Sequence[dict[str, Any]]
) -> Literal["crowds", "objects"] | None:
    """None where the file cannot tell. `single_objects` counts those without the flag, by label."""
    if not all(mask.is_flagged for mask in painted):
        return "crowds"  # its writer has a way to paint a single object
    is_cvats = all(isinstance(mask.attributes, dict) and "occluded" in mask.attributes for mask in painted)
    if is_cvats or all(category.get("supercategory") == _SUPERVISIONS_SUPERCATEGORY for category in categories):
        return "objects"
    is_one_in_an_image = len({(mask.image, mask.label) for mask in painted}) == len(painted)
    by_label = Counter(mask.label for mask in painted)
    are_few = all(count <= max(single_objects[label] / _FEWEST_BESIDE_A_CROWD, 1) for label, count in by_label.items())
    return "crowds" if (is_one_in_an_image and are_few) or _COCOS_OWN.search(str(info)) else None


def note_on_the_flag(meaning: str | None) -> str:
    """The message that tells the user how the flag is read, or with None asks what it means."""
    endings = {
        "objects": "as this file's tool writes it, and [is|are] read as single objects. "
        "For crowds, set `iscrowd: crowds`",
        "crowds": "and [is|are] read as COCO's crowds. For single objects, set `iscrowd: objects`",
        None: "which COCO does for a crowd, and CVAT and supervision for one object. "
        "Say which, on this dataset in the job: `iscrowd: crowds` or `iscrowd: objects`",
    }
    return "{n} painted [mask has|masks have] `iscrowd` set, " + endings[meaning]
