# The aligned preset on BCCD, with augmentation, for about four times the CPU time of jobs/bccd.yaml.
name: bccd-aligned-long
model:
  config: raydet/aligned_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 288, INPUT.MIN_SIZE_TEST: 288}
training: {steps: 2100, batch_size: 4, lr: 0.002, ema: 0.995}
data:
  train: [{path: ../../datasets/bccd, split: train}]
  val: [{path: ../../datasets/bccd, split: val}]
sampling: {repeat_threshold: 0.8}
augment:
  - {target: mosaic, chance: 0.5, until: 0.85}
  - {target: RandomFlip, horizontal: false, vertical: true}
  - color_jitter
evaluation: {schedule: {every: 700}}
wandb: {mode: disabled}
scaling: {workers: 0, cpus_per_worker: 1}
