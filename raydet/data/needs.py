"""What a job and its model require of their data."""

from dataclasses import dataclass

from raydet.data.omni3d_filter import Omni3dFilter
from raydet.utils import revisions


@dataclass(frozen=True)
class Needs:
    """It decides how the files are read, and which objects and images are kept."""

    masks: bool = False
    keypoints: bool = False
    min_keypoints: int = 0
    semantic: bool = False
    filter_empty: bool = True
    omni3d: Omni3dFilter | None = None  # where the config has Omni3D's own settings
    own_mapper: bool = False  # the user's mappers read the images, so raydet need not be able to
    skips_bad_images: bool = False
    revision: int = revisions.CURRENT

    @property
    def reads_as_first_released(self) -> bool:
        """Whether this is for a run that must go on with the data as the first release read it."""
        return self.revision == revisions.FIRST
