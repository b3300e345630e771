# Teaches Meta's Llama 3.1 8B a language, on trn1.32xlarge nodes. Prepare the data with an extended tokenizer.
# Needs HF_TOKEN. Each stage gets the default learning rate for the weights that it trains.
run:
  max_restarts: 10  # With their pauses, they outlast an outage of half an hour.
model:
  config: llama3.1-8b  # Training takes the config that comes with the weights.
  init_from: meta-llama/Llama-3.1-8B
data:
  seq_len: 8192
train:
  only: embeddings
  max_steps: 2000
  global_batch_size: 512
  micro_batch_size: 1
  recompute: none
  on_spike: rollback
stages:
  - {after_step: 200, train.only: all}
parallel:
  device: neuron
  instance_type: trn1.32xlarge
  tp: 32
  keep_gathered: true
eval:
  every_steps: 100
  max_samples: 1024
