# Run draw_data.py first. Modules beside the job file are found.
name: csv-reader
model:
  config: raydet/retinanet_r18
  weights: none
  overrides:
    MODEL.BACKBONE.NAME: timm/test_resnet
    INPUT.MIN_SIZE_TRAIN: 128
    INPUT.MIN_SIZE_TEST: 128
training: {steps: 100, batch_size: 8, lr: 0.003}
data:
  train:
    - {path: datasets/boxes.csv, format: csv_boxes:read, holdout: 0.2}
scaling: {workers: 2}
