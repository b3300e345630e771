# A 48M-parameter Llama in fp32 on all cores of a CPU, for timing.
model:
  config: llama3.1-8b
  overrides:
    vocab_size: 32000
    hidden_size: 512
    intermediate_size: 1792
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 2
    bos_token_id: 1
    eos_token_id: 2
data:
  path: builtin:pydoc
  seq_len: 512
train:
  max_steps: 20
  global_batch_size: 4
  micro_batch_size: 4
  precision: fp32
  compile: true
optim:
  warmup_steps: 0
parallel:
  device: cpu
