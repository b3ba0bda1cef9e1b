version: 1
name: run
storage: ..
seed: 0
imports:
- tests.support.toy
python_path:
- ../..
model:
  config: raydet/retinanet_r18
  weights: none
  overrides:
    MODEL.META_ARCHITECTURE: Toy
training:
  steps: 4
  batch_size: 4
  lr: 0.003
  precision: auto
  accumulate: 1
  ema: 0.9
  optimizer:
    target: adamw
    betas:
    - 0.9
    - 0.99
  clip_norm: 5.0
  channels_last: auto
  batched_losses: auto
  compile: false
  log_every: 2
data:
  train:
  - path: ../../data/studio_train.json
    source: studio
    sources: {}
    rename: {}
    unlabelled: []
  - path: ../../data/field_train.json
    source: field
    sources: {}
    rename: {}
    unlabelled: []
  val:
  - path: ../../data/studio_val.json
    name: studio
    sources: {}
    rename: {}
    unlabelled: []
  pixel_range: auto
  on_bad_image: fail
  limit: 1
sampling:
  repeat_threshold: 0.0
  balance: false
augment:
- target: color_jitter
  chance: 1.0
  until: 1.0
evaluation:
  schedule:
    unit: step
    every: 2
    then: []
    start: 0
  best:
    metric: bbox/AP
    mode: max
  batch_size: 4
  precision: fp32
  frequency_bounds:
  - 10
  - 100
hooks: []
checkpoint:
  every: 500
  every_minutes: 10.0
  keep: 2
wandb:
  project: raydet
  tags: []
  mode: disabled
  images: 8
  log_model: false
loggers: []
scaling:
  workers: 0
  cpus_per_worker: 1.0
  gpus_per_worker: 0
  resources: {}
  label_selector: {}
  max_failures: 3
  autoscaling: auto
  timeout_minutes: 30.0
