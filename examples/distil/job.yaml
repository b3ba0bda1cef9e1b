# Modules beside the job file are found. Importing raydet.data.demo draws the demo's datasets, and registers them.
name: distil
imports: [raydet.data.demo]
model:
  config: raydet/retinanet_r18
  weights: none
  overrides:
    MODEL.BACKBONE.NAME: timm/test_resnet
    INPUT.MIN_SIZE_TRAIN: 128
    INPUT.MIN_SIZE_TEST: 128
training:
  steps: 100
  batch_size: 8
  lr: 0.003
  step: {target: distil:Distil, weight: 0.1}
data:
  train: [{catalog: demo_studio_train}]
  val: [{catalog: demo_studio_val}]
scaling: {workers: 2}
