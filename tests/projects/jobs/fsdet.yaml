python_path: [., src/few-shot-object-detection, src/few-shot-object-detection/tools]
imports: [older_libraries, fsdet.config.defaults]  # the second adds its keys to detectron2's own defaults
model:
  config: src/few-shot-object-detection/configs/COCO-detection/faster_rcnn_R_101_FPN_ft_all_10shot.yaml
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {DEPTH: 50, WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.FPN.OUT_CHANNELS: 32
    MODEL.ROI_BOX_HEAD.FC_DIM: 32
    MODEL.RPN: {POST_NMS_TOPK_TRAIN: 100, POST_NMS_TOPK_TEST: 20}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [{path: data/bccd, split: train}]
  val: [{path: data/bccd, split: val}]
  limit: 8
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
