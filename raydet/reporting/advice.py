"""What to try against each thing that costs AP."""

# By the cause of a `Cost`: its title, and what to try.
ADVICE = {
    "wrong_class": (
        "Wrong class",
        "The objects are found, and named wrongly. See which classes are mixed up in the confusion matrix, and check "
        "their labels with `raydet audit`. If they are rare, set `training.class_loss: balanced`.",
    ),
    "loose_box": (
        "Loose boxes",
        "Raise INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST in `model.overrides`, or `training.steps`. If the labels "
        "themselves are loose, `raydet audit` shows it.",
    ),
    "duplicate": (
        "Duplicates",
        "Lower MODEL.RETINANET.NMS_THRESH_TEST or MODEL.ROI_HEADS.NMS_THRESH_TEST in `model.overrides`.",
    ),
    "false_alarm": (
        "False alarms",
        "They may be objects that nobody labelled: run `raydet audit`. If they are not, add training images without "
        "objects, and set `data.background_images: auto`.",
    ),
    "miss": (
        "Missed objects",
        "Raise `training.steps`, or the input size. `evaluation.class_prior: auto` keeps more rare detections.",
    ),
    "small_objects": (
        "Small objects",
        "Raise INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST in `model.overrides`. For large images, add `tiling: {}`.",
    ),
    "rare_classes": (
        "Rare and common classes",
        "They score below the frequent ones. Add `paste_rare` to `augment`, and set `training.class_loss: balanced`.",
    ),
    "source": (
        "The source {source}",
        "It scores below the others. Try `sampling.balance: equal`, and check its labels with `raydet audit`.",
    ),
}
