# Apply it with: kubectl apply --filename THIS_FILE
# Follow it with: kubectl --namespace training logs --follow --tail=-1 --selector trainer/job=llama3-1-8b-trn1,ray.io/node-type=head --container ray-job-submitter
# KubeRay does not restart a RayJob that exists. To continue or to change one, delete it first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llama3-1-8b-trn1-7146a93604
  labels:
    volcano.sh/queue-name: llama
    trainer/job: llama3-1-8b-trn1
    trainer/part: train
  namespace: training
immutable: true
data:
  config.yaml: |
    run.dir: /shared/runs/llama3.1-8b-trn1
    run.max_restarts: 10
    model.config: llama3.1-8b
    data.path:
    - /shared/tokens
    data.tokenizer: meta-llama/Llama-3.1-8B
    data.seq_len: 8192
    train.max_steps: 30000
    train.global_batch_size: 1024
    train.on_spike: rollback
    optim.lr: 0.0003
    optim.warmup_steps: 2000
    parallel.device: neuron
    parallel.instance_type: trn1.32xlarge
    parallel.nodes: 4
    parallel.tp: 32
    parallel.keep_gathered: true
    checkpoint.grace_s: 300
    eval.max_samples: 1024
  logged.sh: |
    trap 'exit 75' TERM INT
    mkdir -p /shared/runs/llama3.1-8b-trn1
    "$@" 2>&1 | (trap '' TERM INT; exec tee -a /shared/runs/llama3.1-8b-trn1/job.log)
    exit "${PIPESTATUS[0]}"
  job.sh: |
    set -e
    trap 'exit 75' TERM INT
    trainer await-nodes 4
    if [[ -e /shared/tokens/.prepared-2ffbc7da7dd5 ]]; then
      echo '/shared/tokens is already prepared.'
    else
      trainer prepare --tokenizer=meta-llama/Llama-3.1-8B --out=/shared/tokens -- /shared/text
      touch /shared/tokens/.prepared-2ffbc7da7dd5
    fi
    if [[ -e /shared/runs/llama3.1-8b-trn1/.precompiled-b9289fc1e7f5 ]]; then
      echo 'The graphs are already compiled.'
    else
      trainer train --config "$(dirname "$0")/config.yaml" mode=precompile
      touch /shared/runs/llama3.1-8b-trn1/.precompiled-b9289fc1e7f5
    fi
    exec trainer train --config "$(dirname "$0")/config.yaml" mode=ray
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llama3-1-8b-trn1
  labels:
    volcano.sh/queue-name: llama
    trainer/job: llama3-1-8b-trn1
    trainer/part: train
  namespace: training
spec:
  podSelector:
    matchLabels:
      trainer/job: llama3-1-8b-trn1
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          trainer/job: llama3-1-8b-trn1
  - from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
    ports:
    - protocol: TCP
      port: 8265
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama3-1-8b-trn1
  labels:
    volcano.sh/queue-name: llama
    trainer/job: llama3-1-8b-trn1
    trainer/part: train
  namespace: training
spec:
  entrypoint: exec bash /etc/trainer/logged.sh bash /etc/trainer/job.sh
  submissionMode: SidecarMode
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: '2.61.0'
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          annotations:
            karpenter.sh/do-not-disrupt: 'true'
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          labels:
            trainer/job: llama3-1-8b-trn1
        spec:
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
          securityContext:
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray-head
            image: 111122223333.dkr.ecr.us-west-2.amazonaws.com/llama-trainer:0.3.0
            resources:
              requests:
                cpu: '4'
                memory: 16Gi
              limits:
                cpu: '4'
                memory: 16Gi
            env:
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: '300'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '5'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            envFrom:
            - secretRef:
                name: hugging-face
            lifecycle:
              preStop:
                exec:
                  command:
                  - trainer
                  - stop
            securityContext:
              allowPrivilegeEscalation: false
            volumeMounts:
            - name: shared
              mountPath: /shared
            - name: files
              mountPath: /etc/trainer
            - name: ray-tmp
              mountPath: /tmp/ray
          volumes:
          - name: shared
            persistentVolumeClaim:
              claimName: fsx-claim
          - name: files
            configMap:
              name: llama3-1-8b-trn1-7146a93604
          - name: ray-tmp
            emptyDir: {}
          serviceAccountName: trainer
          nodeSelector:
            karpenter.sh/nodepool: general
    workerGroupSpecs:
    - groupName: workers
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams:
        resources: '''{"neuron_cores": 32}'''
      template:
        metadata:
          annotations:
            karpenter.sh/do-not-disrupt: 'true'
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          labels:
            trainer/job: llama3-1-8b-trn1
        spec:
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
          securityContext:
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray-worker
            image: 111122223333.dkr.ecr.us-west-2.amazonaws.com/llama-trainer:0.3.0
            resources:
              requests:
                cpu: '120'
                memory: 440Gi
                aws.amazon.com/neuron: '16'
                vpc.amazonaws.com/efa: '8'
              limits:
                aws.amazon.com/neuron: '16'
                vpc.amazonaws.com/efa: '8'
                memory: 440Gi
            env:
            - name: FI_EFA_USE_HUGE_PAGE
              value: '0'
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: '300'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '2'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            envFrom:
            - secretRef:
                name: hugging-face
            lifecycle:
              preStop:
                exec:
                  command:
                  - trainer
                  - stop
                  - --drain
            securityContext:
              allowPrivilegeEscalation: false
            volumeMounts:
            - name: shared
              mountPath: /shared
            - name: files
              mountPath: /etc/trainer
            - name: shm
              mountPath: /dev/shm
            - name: ray-tmp
              mountPath: /tmp/ray
          volumes:
          - name: shared
            persistentVolumeClaim:
              claimName: fsx-claim
          - name: files
            configMap:
              name: llama3-1-8b-trn1-7146a93604
          - name: shm
            emptyDir:
              medium: Memory
          - name: ray-tmp
            emptyDir: {}
          serviceAccountName: trainer
          nodeSelector:
            karpenter.sh/nodepool: trainium
            node.kubernetes.io/instance-type: trn1.32xlarge
          tolerations:
          - key: aws.amazon.com/neuron
            operator: Exists
            effect: NoSchedule
          - key: team
            operator: Equal
            value: llm
            effect: NoSchedule
