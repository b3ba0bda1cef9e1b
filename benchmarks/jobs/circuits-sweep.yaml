# A plain job on long-tailed diagrams, in short runs. With no space of its own, it gets the default one.
name: circuits
model:
  config: raydet/aligned_r18
  overrides: {INPUT.MIN_SIZE_TRAIN: 160, INPUT.MAX_SIZE_TRAIN: 224, INPUT.MIN_SIZE_TEST: 160, INPUT.MAX_SIZE_TEST: 224}
training: {steps: 300, batch_size: 4}
data:
  train: [{path: ../../datasets/circuits/train.json, images: ../../datasets/circuits/images}]
  val: [{path: ../../datasets/circuits/val.json, images: ../../datasets/circuits/images}]
wandb: {mode: disabled}
