#!/usr/bin/env bash
#SBATCH --job-name=llama31-8b
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300

mkdir -p /fsx/runs/compile-cache /fsx/runs/llama31-8b
saves() { grep -c '"event": "saved"' /fsx/runs/llama31-8b/events.jsonl 2>/dev/null || true; }
before=$(saves)
# Each node stops and exits in its own time, so srun must not kill the others.
options=(--kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE")
[[ ! -d /opt/sagemaker_cluster ]] || options+=(--auto-resume=1)  # HyperPod replaces faulty nodes.
srun "${options[@]}" --container-image=/fsx/llama-trainer.sqsh \
  --container-writable \
  --container-mounts=/fsx/fineweb:/fsx/fineweb:ro,/fsx/runs/compile-cache:/fsx/runs/compile-cache,/fsx/runs/llama31-8b:/fsx/runs/llama31-8b,/dev/neuron0:/dev/neuron0,/dev/neuron1:/dev/neuron1,/dev/neuron2:/dev/neuron2,/dev/neuron3:/dev/neuron3,/dev/neuron4:/dev/neuron4,/dev/neuron5:/dev/neuron5,/dev/neuron6:/dev/neuron6,/dev/neuron7:/dev/neuron7,/dev/neuron8:/dev/neuron8,/dev/neuron9:/dev/neuron9,/dev/neuron10:/dev/neuron10,/dev/neuron11:/dev/neuron11,/dev/neuron12:/dev/neuron12,/dev/neuron13:/dev/neuron13,/dev/neuron14:/dev/neuron14,/dev/neuron15:/dev/neuron15,/dev/infiniband:/dev/infiniband \
  trainer train \
  run.dir=/fsx/runs/llama31-8b \
  run.max_restarts=10 \
  model.config=llama3.1-8b \
  'data.path=["/fsx/fineweb/tokens"]' \
  data.seq_len=8192 \
  train.max_steps=30000 \
  train.global_batch_size=1024 \
  train.on_spike=rollback \
  optim.lr=0.0003 \
  optim.warmup_steps=2000 \
  parallel.device=neuron \
  parallel.instance_type=trn1.32xlarge \
  parallel.nodes=4 \
  parallel.tp=32 \
  parallel.replace_timeout_s=300 \
  parallel.keep_gathered=true \
  checkpoint.grace_s=300 \
  precompile.before_training=true \
  eval.max_samples=1024
status=$?

if [[ $status == 75 ]]; then  # The job has stopped early, and the run is saved.
  scontrol requeue "$SLURM_JOB_ID"
elif [[ $status != 0 && $status != 2 ]]; then
  # A node may have failed. The file has a line for each failure since the last new checkpoint.
  failures=/fsx/runs/llama31-8b/".failures-$SLURM_JOB_ID"
  [[ $(saves) == "$before" ]] || rm -f "$failures"
  mkdir -p /fsx/runs/llama31-8b && echo "$status" >>"$failures" || exit "$status"
  (($(wc -l <"$failures") > 10)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
