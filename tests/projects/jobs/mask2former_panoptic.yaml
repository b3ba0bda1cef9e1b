python_path: [., src/Mask2Former]
imports: [uncompiled_attention, without_panopticapi, drawn_scenes]
model:
  config: src/Mask2Former/configs/coco/panoptic-segmentation/maskformer2_R50_bs16_50ep.yaml
  setup: [detectron2.projects.deeplab:add_deeplab_config, mask2former:add_maskformer2_config]
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.SEM_SEG_HEAD: {CONVS_DIM: 32, MASK_DIM: 32, TRANSFORMER_ENC_LAYERS: 1}
    MODEL.MASK_FORMER: {HIDDEN_DIM: 32, DIM_FEEDFORWARD: 32, DEC_LAYERS: 3, NUM_OBJECT_QUERIES: 20, TRAIN_NUM_POINTS: 256}
    TEST.DETECTIONS_PER_IMAGE: 10
    INPUT: {IMAGE_SIZE: 64, MIN_SIZE_TEST: 64}
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [train_panoptic]
  val: [val_panoptic]
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
