python_path: [., src/SparseR-CNN/projects/SparseRCNN]
imports: [sparsercnn_version_check]
model:
  config: src/SparseR-CNN/projects/SparseRCNN/configs/sparsercnn.res50.100pro.3x.yaml
  setup: sparsercnn:add_sparsercnn_config
  trainer: train_net:Trainer
  weights: none
  overrides:  # these only make the model small
    MODEL.RESNETS: {WIDTH_PER_GROUP: 4, RES2_OUT_CHANNELS: 16, STEM_OUT_CHANNELS: 8, NORM: BN}
    MODEL.FPN.OUT_CHANNELS: 32
    MODEL.SparseRCNN: {HIDDEN_DIM: 32, DIM_FEEDFORWARD: 32, DIM_DYNAMIC: 8, NUM_HEADS: 2, NUM_PROPOSALS: 50}
    INPUT: {MIN_SIZE_TRAIN: [128], MIN_SIZE_TEST: 128}
training: {steps: 4, batch_size: 4, log_every: 1}
data:
  train: [{path: data/bccd, split: train}]
  val: [{path: data/bccd, split: val}]
  limit: 8
validation_loss: {every: 2}
wandb: {mode: disabled}
scaling: {workers: 2, cpus_per_worker: 1}
