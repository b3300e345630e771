# Fine-tunes all of Qwen3 8B on examples, on one trn2.48xlarge node.
model:
  config: qwen3-8b  # Training takes the config that comes with the weights.
  init_from: Qwen/Qwen3-8B
data:
  seq_len: 2048
  document_mask: true
  val_fraction: 0.02
train:
  epochs: 3
  global_batch_size: 32
  micro_batch_size: 1
  recompute: selective
optim:
  lr: 2e-5
  min_lr: 0
  schedule: linear
  warmup_steps: 10
  weight_decay: 0
parallel:
  backend: neuron
  device: neuron
  instance_type: trn2.48xlarge
  tp: 4
eval:
  at_start: true
  every_steps: 25
  max_samples: 256
