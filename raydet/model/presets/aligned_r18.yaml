_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: AlignedDetector
  BACKBONE: {FREEZE_AT: 2}  # saves about the time that the finest level takes
  FPN: {IN_FEATURES: [res2, res3, res4, res5], NORM: BN}
  RETINANET:
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CONVS: 1
    NORM: BN
    SCORE_THRESH_TEST: 0.02
    NMS_THRESH_TEST: 0.6
    TOPK_CANDIDATES_TEST: 600
SOLVER: {BASE_LR: 0.003}
