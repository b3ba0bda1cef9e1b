python_path: [., src/omni3d, src/pytorch3d]
imports: [uncompiled_pytorch3d]
model:
  config: src/omni3d/configs/cubercnn_ResNet34_FPN.yaml
  setup: cubercnn.config:get_cfg_defaults
  trainer: cube_trainer:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS.DEPTH: 18
    MODEL.FPN.OUT_CHANNELS: 32
    MODEL.ROI_BOX_HEAD.FC_DIM: 32
    MODEL.ROI_CUBE_HEAD.FC_DIM: 32
    MODEL.RPN: {POST_NMS_TOPK_TRAIN: 50, POST_NMS_TOPK_TEST: 20}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
training: {steps: 4, batch_size: 4, log_every: 1, lr: 0.001}
data:
  train: [{path: omni/train.json, images: data/bccd}]
  val: [{path: omni/val.json, images: data/bccd}]
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
