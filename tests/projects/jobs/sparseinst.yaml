python_path: [src/SparseInst, src/SparseInst/tools]
model:
  config: src/SparseInst/configs/sparse_inst_r50_giam.yaml
  setup: sparseinst:add_sparse_inst_config
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.SPARSE_INST.ENCODER.NUM_CHANNELS: 32
    MODEL.SPARSE_INST.DECODER: {NUM_MASKS: 30, KERNEL_DIM: 16, INST: {DIM: 32, CONVS: 1}, MASK: {DIM: 32, CONVS: 1}}
    INPUT: {MIN_SIZE_TRAIN: [192], MIN_SIZE_TEST: 192}
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [{path: data/fruits_nuts/trainval.json, holdout: 0.25}]
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
