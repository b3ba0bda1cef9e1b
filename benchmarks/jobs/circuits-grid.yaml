# Eval schedules, repeat thresholds and balance on long-tailed diagrams from three sources, in short runs.
name: circuits
model:
  config: raydet/aligned_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 160, INPUT.MAX_SIZE_TRAIN: 224, INPUT.MIN_SIZE_TEST: 160, INPUT.MAX_SIZE_TEST: 224}
training: {steps: 400, batch_size: 4}
data:
  train:
    - path: ../../datasets/circuits/train.json
      images: ../../datasets/circuits/images
      sources: &sources {0: books, 1: papers, 2: web}
  val: [{path: ../../datasets/circuits/val.json, images: ../../datasets/circuits/images, sources: *sources}]
evaluation: {schedule: {every: 400}, precision: auto}
scaling: {workers: 1, cpus_per_worker: 1}
wandb: {mode: disabled}
sweep:
  space:
    evaluation.schedule.every: [400, 100]
    sampling.repeat_threshold: [0, 0.1, 1]
    sampling.balance: [false, equal]
  scheduler: none
