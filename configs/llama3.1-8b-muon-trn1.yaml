# Llama 3.1 8B from scratch on trn1.32xlarge nodes, with Muon and a linear decay to zero. See docs/muon.md.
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
  recompute: none
  on_spike: rollback
optim:
  name: muon
  lr: 3e-4  # That of llama3.1-8b-trn1, since Muon's update is scaled to the size of AdamW's.
  warmup_steps: 2000
  schedule: linear
  min_lr: 0
parallel:
  device: neuron
  instance_type: trn1.32xlarge
  tp: 32
  keep_gathered: true
eval:
  max_samples: 1024
