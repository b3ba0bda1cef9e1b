name: area-head
imports: [area_project, raydet.data.demo]  # modules beside the job file are found
model:
  config: raydet/faster_rcnn_r18
  setup: area_project:add_config
  weights: none
  overrides:
    MODEL.ROI_HEADS.NAME: FillROIHeads
    MODEL.FILL_HEAD.LOSS_WEIGHT: 0.5
    MODEL.BACKBONE.NAME: timm/test_resnet
    INPUT.MIN_SIZE_TRAIN: 128
    INPUT.MIN_SIZE_TEST: 128
training:
  steps: 100
  optimizer: {target: area_project:build_optimizer, betas: [0.9, 0.99]}
data:
  train: demo_studio_train
  val: demo_studio_val
  mapper: area_project:FillMapper
evaluation:
  evaluator: area_project:build_evaluator
hooks: [{target: area_project:BiasHook, period: 3}]
scaling: {workers: 2}
