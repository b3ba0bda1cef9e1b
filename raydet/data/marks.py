"""The marks and reserved class names that raydet puts into files for a labelling tool, and looks for when it reads."""

MODEL_LABELLED = "model_labelled"  # a field of an object or an image, which a tool's export drops or moves
MODEL_VERSION = "model-labelled"  # the same, where a format has a place for its labels' author
YOLO_MARKS = "model-labelled.csv"  # lists a model's label files, since YOLO's rows have no room for a mark
DIFFICULT = "raydet_difficult"  # VOC's flag in a COCO file. Other scorers heed no `difficult`.
IGNORED_CLASS = "raydet: ignore"  # stands for a region to ignore, since tools want a class for every shape
SUGGESTION = "model-labelled: "  # begins the class of an audit's suggestion
REMOVE = "remove"  # ends it, where the suggestion is to delete a label
LOCAL_FILES = "/data/local-files/?d="  # how Label Studio's URL of a local file begins
FIELDS_NOTE = "raydet: "  # begins the note of a region in Label Studio that holds an object's other fields, as JSON
