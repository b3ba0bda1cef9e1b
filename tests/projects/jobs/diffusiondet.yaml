python_path: [src/DiffusionDet]
model:
  config: src/DiffusionDet/configs/diffdet.coco.res50.yaml
  setup: [diffusiondet:add_diffusiondet_config, diffusiondet.util.model_ema:add_model_ema_configs]
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.FPN.OUT_CHANNELS: 32
    MODEL.DiffusionDet: {HIDDEN_DIM: 32, DIM_FEEDFORWARD: 32, DIM_DYNAMIC: 8, NUM_HEADS: 2, NUM_PROPOSALS: 50, SAMPLE_STEP: 4}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [{path: data/bccd, split: train}]
  val: [{path: data/bccd, split: val}]
  limit: 8
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
