python_path: [., src/CutLER/cutler]
imports: [older_libraries]
model:
  config: src/CutLER/cutler/model_zoo/configs/CutLER-ImageNet/cascade_mask_rcnn_R_50_FPN.yaml
  setup: config:add_cutler_config
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small, and let its script run on a CPU
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.FPN: {OUT_CHANNELS: 32, NORM: BN}
    MODEL.ROI_BOX_HEAD.FC_DIM: 32
    MODEL.ROI_MASK_HEAD.CONV_DIM: 32
    MODEL.RPN: {POST_NMS_TOPK_TRAIN: 100, POST_NMS_TOPK_TEST: 20}
    TEST: {DETECTIONS_PER_IMAGE: 10, PRECISE_BN: {NUM_ITER: 2}}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
    SOLVER.AMP.ENABLED: false
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [{path: data/fruits_nuts/trainval.json, holdout: 0.25}]
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
