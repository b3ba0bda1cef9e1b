"""What to tell a user who gives a folder of images without labels."""

import shlex

from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.utils import paths


def advice_for(place: str) -> str:
    """Sentences to add to a refusal of `place`. There are none unless it is a folder with images."""
    files = paths.visible_files(place) if paths.is_folder(place) else []
    if not any(paths.suffix(file) in IMAGE_SUFFIXES for file in files):
        return ""
    return (
        f"\nIf its images have no labels yet, a trained model can pre-label them: "
        f"raydet label RUN {shlex.quote(place)}\nWith no run yet, label a first batch in a labelling tool."
    )
