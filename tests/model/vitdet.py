"""ViTDet, shrunk, as a user's own LazyConfig."""

from detectron2 import model_zoo

model = model_zoo.get_config("common/models/mask_rcnn_vitdet.py").model
dataloader = model_zoo.get_config("common/data/coco.py").dataloader
train = model_zoo.get_config("common/train.py").train
optimizer = model_zoo.get_config("common/optim.py").AdamW
lr_multiplier = model_zoo.get_config("common/coco_schedule.py").lr_multiplier_1x

model.backbone.net.update(img_size=96, embed_dim=32, depth=2, num_heads=2, window_size=2, window_block_indexes=[0])
model.backbone.square_pad = 96
model.proposal_generator.post_nms_topk = (20, 10)
model.roi_heads.batch_size_per_image = 8
dataloader.test.mapper.augmentations[0].short_edge_length = 96
dataloader.train.mapper.augmentations[0].short_edge_length = (96,)
