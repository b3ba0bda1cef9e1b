python_path: [src/detectron2/projects/TridentNet]
model:
  config: src/detectron2/projects/TridentNet/configs/tridentnet_fast_R_50_C4_1x.yaml
  setup: tridentnet:add_tridentnet_config
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.RPN: {POST_NMS_TOPK_TRAIN: 50, POST_NMS_TOPK_TEST: 20}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
training: {steps: 4, batch_size: 4, log_every: 1, lr: 0.001}
data:
  train: [{path: data/bccd, split: train}]
  val: [{path: data/bccd, split: val}]
  limit: 8
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
