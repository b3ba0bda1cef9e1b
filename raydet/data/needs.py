"""What a job and its model require of their data."""

from dataclasses import dataclass

from raydet.data.checks.omni3d_filter import Omni3dFilter


@dataclass(frozen=True)
class Needs:
    """It decides how the files are read, and which objects and images are kept."""

    masks: bool = False
    supports_box_only: bool = True  # whether the model can keep an object with only a box out of the mask's loss
    keypoints: bool = False
    min_keypoints: int = 0
    semantic: bool = False
    filter_empty: bool = True
    keeps_background: bool = False  # the filter then spares the images that have no objects at all
    # A project's model may number classes by a table of its own. These are the class counts that its config states.
    project_class_counts: tuple[int, ...] = ()
    omni3d: Omni3dFilter | None = None  # where the config has Omni3D's own settings
    own_mapper: bool = False  # the user's mappers read the images, so raydet need not be able to
    skips_bad_images: bool = False

    @property
    def requires_all_masks(self) -> bool:
        """Whether training can use an image only if all of its objects have masks."""
        return self.masks and (self.own_mapper or not self.supports_box_only)
