#!/usr/bin/env bash
# Run it again to continue the run.
set -euo pipefail
mkdir -p /mnt/runs/compile-cache /mnt/runs/llama31-8b
log=/mnt/runs/llama31-8b/node-${NODE_RANK:-0}.log

# The caller's Neuron, EFA and NCCL variables go in, and no limit goes past this host's.
options=()
for name in $(compgen -e); do
  case $name in NEURON_* | TORCH_NEURONX_* | NXD_* | XLA_* | CCOM_* | FI_* | OFI_* | NCCL_* | GLOO_*)
    options+=(--env "$name") ;;
  esac
done
files=$(ulimit -Hn)
[[ $files != unlimited && $files -lt 65535 ]] || files=65535
shm_mb=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE) >> 21))
options+=(--ulimit "nofile=$files:$files" --shm-size "$((shm_mb < 16384 ? shm_mb : 16384))m")
locked=$(ulimit -Hl)
[[ $locked == unlimited ]] && locked=-1 || locked=$((locked * 1024))
options+=(--ulimit "memlock=$locked:$locked")

copy_to_log() {
  trap '' INT TERM  # It outlives a Ctrl-C, for the lines of the last save.
  while IFS= read -r line || [[ -n $line ]]; do
    printf '%s\n' "$line" >>"$log" || true
    printf '%s\n' "$line"
  done
}
exec > >(copy_to_log) 2> >(copy_to_log >&2)
exec docker run --rm --name llama31-8b --stop-timeout 300 "${options[@]}" \
  --device /dev/neuron0 --device /dev/neuron1 --device /dev/neuron2 \
  --device /dev/neuron3 --device /dev/neuron4 --device /dev/neuron5 \
  --device /dev/neuron6 --device /dev/neuron7 --device /dev/neuron8 \
  --device /dev/neuron9 --device /dev/neuron10 --device /dev/neuron11 \
  --device /dev/neuron12 --device /dev/neuron13 --device /dev/neuron14 \
  --device /dev/neuron15 \
  --mount type=bind,source=/mnt/fineweb,target=/mnt/fineweb,readonly \
  --mount type=bind,source=/mnt/runs/compile-cache,target=/mnt/runs/compile-cache \
  --mount type=bind,source=/mnt/runs/llama31-8b,target=/mnt/runs/llama31-8b \
  llama-trainer:latest train \
  run.dir=/mnt/runs/llama31-8b \
  run.max_restarts=10 \
  model.config=llama3.1-8b \
  'data.path=["/mnt/fineweb/tokens"]' \
  data.seq_len=8192 \
  train.max_steps=30000 \
  train.global_batch_size=1024 \
  train.on_spike=rollback \
  optim.lr=0.0003 \
  optim.warmup_steps=2000 \
  parallel.device=neuron \
  parallel.instance_type=trn1.32xlarge \
  parallel.tp=32 \
  parallel.keep_gathered=true \
  checkpoint.grace_s=300 \
  eval.max_samples=1024
