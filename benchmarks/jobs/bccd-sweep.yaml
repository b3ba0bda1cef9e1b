# Eight settings on BCCD, where red cells outnumber each other class by eleven to one. A tiny model keeps it short.
name: bccd-small
model:
  config: raydet/retinanet_r18
  weights: none
  overrides: {MODEL.BACKBONE.NAME: timm/test_resnet, INPUT.MIN_SIZE_TRAIN: 168, INPUT.MIN_SIZE_TEST: 168}
training: {steps: 240, batch_size: 4}
data:
  train: [{path: ../../datasets/bccd, split: train}]
  val: [{path: ../../datasets/bccd, split: val}]
wandb: {mode: disabled}
scaling: {workers: 1}
sweep:
  space:
    training.lr: [0.0003, 0.001, 0.003, 0.01]
    sampling.repeat_threshold: [0, 1]
  rungs: [50, 100]
  reduction_factor: 4
