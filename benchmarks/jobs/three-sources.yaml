# Three sources of very different size, in two formats, under each kind of balance.
name: three-sources
model:
  config: raydet/retinanet_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 224, INPUT.MAX_SIZE_TRAIN: 320, INPUT.MIN_SIZE_TEST: 224, INPUT.MAX_SIZE_TEST: 320}
training: {steps: 150, batch_size: 6}
data:
  train:
    - {path: ../../../shared/data/bccd, split: train, source: bccd}
    - {path: ../../../shared/data/chess/valid, source: chess}
    - {path: ../../../shared/data/fruits_nuts/trainval.json, source: fruits, name: fruits, holdout: 0.28}
  val:
    - {path: ../../../shared/data/bccd, split: val, name: bccd}
    - {path: ../../../shared/data/chess/test, name: chess}
scaling: {workers: 2}
sweep:
  space:
    sampling.balance: [false, true, equal]
  scheduler: none
