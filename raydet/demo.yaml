# What `raydet demo` trains: shapes with a long tail, from a large source and a small one. It downloads nothing.
name: demo
imports: [raydet.data.demo]
model:
  config: raydet/retinanet_r18
  weights: none
  overrides:
    MODEL.BACKBONE.NAME: timm/test_resnet  # tiny, so that it learns from scratch in a minute
    INPUT.MIN_SIZE_TEST: 128
training: {steps: 300, batch_size: 8, lr: 0.003}
data:
  train:
    - {catalog: demo_studio_train, source: studio}
    - {catalog: demo_field_train, source: field}
  val:
    - {catalog: demo_studio_val, name: studio}
    - {catalog: demo_field_val, name: field}
sampling: {repeat_threshold: 0.5, balance: true}
random_size: {ratio_range: [3, 5], base: [128, 128], interval: 10}
validation_loss: {every: 25, max_images: 32}
evaluation:
  schedule: {every: 100, then: [{at: 200, every: 50}]}
scaling: {workers: 2}
