python_path: [src/YOLOF, src/YOLOF/tools]
imports: [yolof.config.defaults]  # it adds its keys to detectron2's own defaults
model:
  config: src/YOLOF/configs/yolof_R_50_C5_1x.yaml
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.YOLOF.ENCODER: {IN_CHANNELS: 128, NUM_CHANNELS: 32, BLOCK_MID_CHANNELS: 8}
    MODEL.YOLOF.DECODER.IN_CHANNELS: 32
    INPUT: {MIN_SIZE_TRAIN: [192], MIN_SIZE_TEST: 192}
training: {steps: 4, batch_size: 4, lr: 0.001, log_every: 1}
data:
  train: [{path: data/fruits_nuts/trainval.json, holdout: 0.25}]
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
