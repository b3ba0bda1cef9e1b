_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: RetinaNet
  FPN: {IN_FEATURES: [res3, res4, res5], NORM: BN}
  ANCHOR_GENERATOR:
    SIZES: [[16, 23, 32], [44, 60, 82], [104, 145, 210]]
  RETINANET:
    IN_FEATURES: [p3, p4, p5]
    IOU_THRESHOLDS: [0.5, 0.5]  # ignored anchors would score high with boxes that were never trained
    NUM_CONVS: 2
    BBOX_REG_LOSS_TYPE: giou
    TOPK_CANDIDATES_TEST: 400
SOLVER: {BASE_LR: 0.003}
