# The same three axes for LVIS v1, on a GPU cluster. It has never been run.
# Put your own bucket in place of s3://my-bucket.
name: lvis
storage: s3://my-bucket/runs
model:
  config: LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml
training: {batch_size: 16, steps: 90000}
data:
  train:
    # Balance needs two sources or more, so a set of your own joins LVIS here.
    - {path: s3://my-bucket/lvis/lvis_v1_train.json, images: s3://my-bucket/coco, source: lvis}
    - {path: s3://my-bucket/own/train.json, source: own}
  val:
    - {path: s3://my-bucket/lvis/lvis_v1_val.json, images: s3://my-bucket/coco, name: lvis}
random_size: {ratio_range: [20, 25], base: [800, 1344]}
validation_loss: {every: 2000, max_images: 512}
evaluation:
  best: {metric: segm/AP}
checkpoint: {every: 5000, every_minutes: 10}
scaling: {workers: [4, 8], gpus_per_worker: 1, cpus_per_worker: 4}
sweep:
  space:
    evaluation.schedule: [{every: 30000}, {every: 30000, then: [{at: 60000, every: 5000}]}]
    sampling.repeat_threshold: [0, 0.001, 0.01]
    sampling.balance: [false, true]
  rungs: [15000, 45000]
