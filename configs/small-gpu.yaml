# Llama 3.2 1B on every GPU of a host, with 40 GB or more each.
model:
  config: llama3.2-1b
data:
  seq_len: 8192
train:
  max_steps: 10000
  global_batch_size: 64
  micro_batch_size: 1
  compile: true
optim:
  lr: 4e-4
  warmup_steps: 200
parallel:
  device: cuda
  instance_type: p5.4xlarge
eval:
  max_samples: 256
