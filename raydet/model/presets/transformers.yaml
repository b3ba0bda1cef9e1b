# For the detectors of the transformers library, with DETR's fine-tuning recipe. hub_models.py adds the model.
VERSION: 2
MODEL:
  META_ARCHITECTURE: TransformersDetector
INPUT:
  FORMAT: RGB
SOLVER:
  OPTIMIZER: ADAMW
  IMS_PER_BATCH: 8
  BASE_LR: 0.0001
  BACKBONE_MULTIPLIER: 0.1
  WEIGHT_DECAY: 0.0001
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model, CLIP_VALUE: 0.1}
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 2000
  STEPS: []
  WARMUP_ITERS: 100
  WARMUP_FACTOR: 0.05
  CHECKPOINT_PERIOD: 500
TEST:
  EVAL_PERIOD: 500
