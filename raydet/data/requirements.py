"""What a job and its model require of their data."""

from dataclasses import dataclass

from raydet.data.checks.omni3d_filter import Omni3dFilter
from raydet.tasks import BoxTask, ShapeTask, label_map_tasks, shape_tasks


@dataclass(frozen=True)
class DataRequirements:
    """It decides how the files are read, and which objects and images are kept."""

    tasks: tuple[str, ...] = (BoxTask.name,)  # whose labels the model trains on
    supports_box_only: bool = True  # whether the model can keep an object with only a box out of a shape's loss
    learns_from_boxes: bool = False  # a project's mapper and model were seen to do without `project_shapes`
    min_keypoints: int = 0
    filter_empty: bool = True
    keeps_background: bool = False  # the filter then spares the images that have no objects at all
    keeps_declared_classes: bool = False  # a project's code may have a table with a row for each, with boxes or not
    omni3d: Omni3dFilter | None = None  # where the config has Omni3D's own settings
    own_mapper: bool = False  # the user's mappers read the images, so raydet need not be able to
    skips_bad_images: bool = False
    renamed: tuple[tuple[str, str | None], ...] = ()  # `model.rename`, which decisions on an older audit follow

    @property
    def shapes(self) -> list[ShapeTask]:
        """What the model needs of an object beside its box."""
        return shape_tasks(self.tasks)

    @property
    def is_rotated(self) -> bool:
        """Whether the model trains on rotated boxes."""
        return any(task.replaces_box for task in self.shapes)

    @property
    def project_shapes(self) -> list[ShapeTask]:
        """Those for which a project's code, and not raydet's, decides what becomes of an object with only a box."""
        is_a_projects = self.own_mapper or not self.supports_box_only
        return [task for task in self.shapes if is_a_projects and task.is_required_by_projects]

    @property
    def required_shapes(self) -> list[ShapeTask]:
        """Training can use an image only if all of its objects have these."""
        return [] if self.learns_from_boxes else self.project_shapes

    @property
    def label_maps(self) -> bool:
        """Whether the model trains on a class for each pixel."""
        return bool(label_map_tasks(self.tasks))
