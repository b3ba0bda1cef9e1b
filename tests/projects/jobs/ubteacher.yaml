python_path: [., src/unbiased-teacher]
imports: [older_libraries, train_net]  # the script registers the model's parts
model:
  config: src/unbiased-teacher/configs/coco_supervision/faster_rcnn_R_50_FPN_sup10_run1.yaml
  setup: ubteacher:add_ubteacher_config
  trainer: ubteacher.engine.trainer:UBTeacherTrainer
  weights: none
  overrides:  # these make the model small, and bring the teacher in within four steps
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.FPN.OUT_CHANNELS: 32
    MODEL.ROI_BOX_HEAD.FC_DIM: 32
    MODEL.RPN: {POST_NMS_TOPK_TRAIN: 100, POST_NMS_TOPK_TEST: 20}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
    SOLVER: {IMG_PER_BATCH_LABEL: 2, IMG_PER_BATCH_UNLABEL: 2}
    DATALOADER: {SUP_PERCENT: 50.0, RANDOM_DATA_SEED_PATH: labelled_images.json}
    SEMISUPNET: {BURN_UP_STEP: 1, BBOX_THRESHOLD: 0.2, EMA_KEEP_RATE: 0.5}
training: {steps: 4, batch_size: 4, log_every: 1, lr: 0.001}
data:
  train: [{path: data/bccd, split: train}]
  val: [{path: data/bccd, split: val}]
  limit: 8
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
