name: curriculum
imports: [raydet.data.demo]
model:
  config: raydet/retinanet_r18
  weights: none
  overrides:
    MODEL.BACKBONE.NAME: timm/test_resnet
    INPUT.MIN_SIZE_TRAIN: 128
    INPUT.MIN_SIZE_TEST: 128
training: {steps: 100, batch_size: 8, lr: 0.003}
data:
  train: demo_studio_train
  val: demo_studio_val
sampling:
  sampler: {target: curriculum:Curriculum, ramp_steps: 50}  # modules beside the job file are found
  repeat_threshold: 0.5
scaling: {workers: 2}
