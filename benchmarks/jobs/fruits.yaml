# Whether the Mask R-CNN preset can fit a small set: it is scored on its own training images.
name: fruits
model: {config: raydet/mask_rcnn_r18}
training: {steps: 120, batch_size: 4}
data:
  train: [{path: ../../datasets/fruits_nuts/trainval.json}]
  val: [{path: ../../datasets/fruits_nuts/trainval.json}]
scaling: {workers: 2}
