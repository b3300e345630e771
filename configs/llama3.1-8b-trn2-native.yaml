# Llama 3.1 8B on trn2.48xlarge nodes, in AWS's layout for TorchNeuron.
run:
  max_restarts: 10  # With their pauses, they outlast an outage of half an hour.
model:
  config: llama3.1-8b
data:
  seq_len: 8192
train:
  max_steps: 30000
  global_batch_size: 1024
  micro_batch_size: 1
  recompute: selective
  compile: true
  on_spike: rollback
optim:
  lr: 3e-4
  warmup_steps: 2000
parallel:
  backend: native
  device: neuron
  instance_type: trn2.48xlarge
  tp: 4
eval:
  max_samples: 1024
