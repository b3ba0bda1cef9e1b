# Blood cells, from the public BCCD dataset. docs/benchmarks/index.md says where to get it.
name: bccd
model:
  config: raydet/retinanet_r18
  overrides: {INPUT.MIN_SIZE_TEST: 240}
training: {steps: 300, batch_size: 8}
data:
  train: [{path: ../datasets/bccd, split: train, name: bccd}]
  val: [{path: ../datasets/bccd, split: val, name: bccd}]
sampling: {repeat_threshold: 0.8}  # platelets are in about half of the images
random_size: {ratio_range: [7, 8], base: [240, 320], interval: 5}  # the images become 216 or 240 pixels high
validation_loss: {every: 50, max_images: 32}
evaluation:
  schedule: {every: 100, then: [{at: 200, every: 50}]}
scaling: {workers: 2}
