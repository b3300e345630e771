# Continues pretraining from the weights of Qwen3 8B Base, on trn2.48xlarge nodes.
run:
  max_restarts: 10  # With their pauses, they outlast an outage of half an hour.
model:
  config: qwen3-8b  # Training takes the config that comes with the weights.
  init_from: Qwen/Qwen3-8B-Base
data:
  seq_len: 8192
train:
  max_steps: 2000
  global_batch_size: 512
  micro_batch_size: 1
  recompute: none
  on_spike: rollback
optim:
  lr: 1.5e-5
  min_lr: 1e-6
  warmup_steps: 100
parallel:
  backend: neuron
  device: neuron
  instance_type: trn2.48xlarge
  tp: 16
  keep_gathered: true
eval:
  every_steps: 100
  max_samples: 1024
