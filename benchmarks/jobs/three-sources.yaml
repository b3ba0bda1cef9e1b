# Three sources of very different size, in two formats. three_sources.py trains on them.
name: three-sources
model:
  config: raydet/aligned_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 224, INPUT.MAX_SIZE_TRAIN: 320, INPUT.MIN_SIZE_TEST: 224, INPUT.MAX_SIZE_TEST: 320}
training: {steps: 150, batch_size: 6}
sampling: {balance: equal}
data:
  train:
    - {path: ../../datasets/bccd, split: train, source: bccd}
    - {path: ../../datasets/chess/valid, source: chess}
    - {path: ../../datasets/fruits_nuts/trainval.json, source: fruits, name: fruits, holdout: 0.28}
  val:
    - {path: ../../datasets/bccd, split: val, name: bccd}
    - {path: ../../datasets/chess/test, name: chess}
