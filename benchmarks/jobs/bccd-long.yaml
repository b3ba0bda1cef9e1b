# BCCD for longer and at a larger size than jobs/bccd.yaml, in one process.
name: bccd-long
model:
  config: raydet/retinanet_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 288, INPUT.MIN_SIZE_TEST: 288}
training: {steps: 900, batch_size: 4, lr: 0.0015, ema: 0.99}
data:
  train: [{path: ../../datasets/bccd, split: train}]
  val: [{path: ../../datasets/bccd, split: val}]
sampling: {repeat_threshold: 0.8}
evaluation: {schedule: {every: 300}}
wandb: {mode: disabled}
scaling: {workers: 0, cpus_per_worker: 1}
