"""Cube R-CNN's hand-written training script, as a trainer class. It expects Omni3D files in omni/."""

import json
from pathlib import Path

import cubercnn.modeling.backbone
import cubercnn.modeling.proposal_generator
import cubercnn.modeling.roi_heads  # noqa: F401
from cubercnn import data, solver, util
from cubercnn.modeling.meta_arch import build_model
from detectron2.data import MetadataCatalog, build_detection_test_loader, build_detection_train_loader
from detectron2.engine import DefaultTrainer

TRAINING_FILES = [Path(__file__).with_name("omni") / "train.json"]


def classes_of(cfg):
    """The run's classes, which Cube R-CNN looks for under a name of its own."""
    classes = MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).thing_classes
    MetadataCatalog.pop("omni3d_model", None)
    MetadataCatalog.get("omni3d_model").thing_classes = [name.lower() for name in classes]
    return classes


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        filters = data.get_filter_settings_from_cfg(cfg) | {"category_names": list(classes_of(cfg))}
        priors = util.compute_priors(cfg, data.Omni3D(list(map(str, TRAINING_FILES)), filter_settings=filters))
        model = build_model(cfg, priors=priors)
        if not cfg.MODEL.USE_BN:
            # raydet puts a model in training mode whenever it needs to, so the freezing is renewed at every pass.
            model.register_forward_pre_hook(lambda module, _: solver.freeze_bn(module))
        return model

    @classmethod
    def build_optimizer(cls, cfg, model):
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_train_loader(cls, cfg):
        classes, mapper = classes_of(cfg), data.DatasetMapper3D(cfg, is_train=True)
        mapper.dataset_id_to_unknown_cats = {}
        for content in (json.loads(file.read_text()) for file in TRAINING_FILES):
            names = {category["id"]: category["name"] for category in content["categories"]}
            known = {names.get(number) for number in content["info"].get("known_category_ids", names)}
            unknown = {label for label, name in enumerate([*classes, "the background"]) if name not in known}
            mapper.dataset_id_to_unknown_cats[content["info"]["id"]] = unknown
        return build_detection_train_loader(cfg, mapper=mapper)

    @classmethod
    def build_test_loader(cls, cfg, dataset_name):
        return build_detection_test_loader(cfg, dataset_name, mapper=data.DatasetMapper3D(cfg, is_train=False))
