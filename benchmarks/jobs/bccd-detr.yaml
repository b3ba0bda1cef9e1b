# transformers' DETR, from its COCO weights.
name: bccd-detr
model:
  config: transformers/facebook/detr-resnet-50
  overrides: {INPUT.MIN_SIZE_TRAIN: 240, INPUT.MIN_SIZE_TEST: 240}
training: {steps: 400, batch_size: 2}
data:
  train: [{path: ../../datasets/bccd, split: train}]
  val: [{path: ../../datasets/bccd, split: val}]
evaluation: {schedule: {every: 100}}
wandb: {mode: disabled}
scaling: {workers: 0, cpus_per_worker: 1}
