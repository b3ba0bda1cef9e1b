# Eval schedules, repeat thresholds and balance, on the demo's data. A few minutes on a laptop.
name: shapes
imports: [raydet.data.demo]
model:
  config: raydet/retinanet_r18
  weights: none
  overrides: {MODEL.BACKBONE.NAME: timm/test_resnet, INPUT.MIN_SIZE_TEST: 128}
training: {steps: 160, batch_size: 8, lr: 0.003}
data:
  train:
    - {catalog: demo_studio_train, source: studio}
    - {catalog: demo_field_train, source: field}
  val:
    - {catalog: demo_studio_val, name: studio}
    - {catalog: demo_field_val, name: field}
random_size: {ratio_range: [3, 4], base: [128, 128]}
validation_loss: {every: 40, max_images: 16}
scaling: {workers: 2}
sweep:
  space:
    evaluation.schedule: [{every: 80}, {every: 80, then: [{at: 120, every: 20}]}]
    sampling.repeat_threshold: [0, 0.8]
    sampling.balance: [false, equal]
  rungs: [60, 100]
