# Runs the CPU image on kind under KubeRay's real operator: from kubectl apply, through a deleted worker, to a finished run.
# It has never been run.
name: KubeRay
on:
  workflow_dispatch:
  push:
    branches: [main]
    paths-ignore: [docs/**, README.md]
  pull_request:
    paths-ignore: [docs/**, README.md]
permissions:
  contents: read
env:
  IMAGE: llama-trainer:ci
  STEPS: "3000"
  RUN: /mnt/shared/runs/tiny # The pods' /shared/runs/tiny, as the runner sees it.
  HEAD: trainer/job=tiny,ray.io/node-type=head
jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    defaults:
      run:
        shell: bash # With pipefail.
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the copies of the image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache/CodeQL
      - name: Build the image for CPUs
        run: BASE_IMAGE=python:3.12-slim TAG=ci scripts/image build --build-arg TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
      - name: Describe a node that shares a folder with the runner
        run: |
          sudo mkdir -p /mnt/shared
          cat >kind.yaml <<EOF
          kind: Cluster
          apiVersion: kind.x-k8s.io/v1alpha4
          nodes:
            - role: control-plane
              extraMounts: [{hostPath: /mnt/shared, containerPath: /shared}]
          EOF
      - uses: helm/kind-action@v1
        with:
          version: v0.30.0 # Kubernetes 1.34, with a network plugin that enforces policies.
          cluster_name: kind
          config: kind.yaml
      - name: Install the operator, the image and a claim
        run: |
          helm install kuberay-operator kuberay-operator --repo https://ray-project.github.io/kuberay-helm/ --version 1.7.0 \
            --namespace kuberay --create-namespace --wait
          kind load docker-image "$IMAGE"
          kubectl label namespace default pod-security.kubernetes.io/enforce=baseline
          kubectl apply --filename - <<EOF
          apiVersion: v1
          kind: PersistentVolume
          metadata: {name: shared}
          spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], hostPath: {path: /shared}}
          ---
          apiVersion: v1
          kind: PersistentVolumeClaim
          metadata: {name: shared}
          spec: {volumeName: shared, storageClassName: "", accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}
          EOF
      - name: Render the job and apply it
        run: |
          docker run --rm --volume "$PWD/deploy/sites:/sites:ro" "$IMAGE" render kuberay --config tiny --image "$IMAGE" \
            --single-job --patch /sites/kind.yaml parallel.nodes=2 "train.max_steps=$STEPS" checkpoint.every_steps=1000 >job.yaml
          kubectl apply --filename job.yaml
          kubectl wait rayjob/tiny --for jsonpath='{.status.jobDeploymentStatus}'=Running --timeout 15m
      - name: The policy admits the job's pods and a forwarded port, and no other pod
        run: |
          head=$(kubectl get pod --selector "$HEAD" --output jsonpath='{.items[0].metadata.name}')
          address=$(kubectl get pod "$head" --output jsonpath='{.status.podIP}')
          for job in tiny other; do
            kubectl run "probe-$job" --image "$IMAGE" --labels "trainer/job=$job" --command -- sleep infinity
            kubectl wait "pod/probe-$job" --for condition=Ready --timeout 5m
          done
          connect="import socket; socket.setdefaulttimeout(10); print(socket.socket().connect_ex(('$address', 8265)) == 0)"
          [[ $(kubectl exec probe-tiny -- python -c "$connect") == True ]]
          [[ $(kubectl exec probe-other -- python -c "$connect") == False ]]
          kubectl port-forward "$head" 8265 &
          curl --fail --retry 10 --retry-all-errors http://127.0.0.1:8265/api/gcs_healthz
          kill $!
      - name: Delete a worker while it trains
        timeout-minutes: 20
        run: |
          until sudo grep --quiet --no-messages '"step": 20,' "$RUN/metrics.jsonl"; do sleep 1; done
          worker=$(kubectl get pod --selector ray.io/node-type=worker --output jsonpath='{.items[0].metadata.name}')
          kubectl delete pod "$worker"
      - name: The run resumes in the same try, finishes, and frees its pods
        timeout-minutes: 45
        run: |
          kubectl wait rayjob/tiny --for jsonpath='{.status.jobDeploymentStatus}'=Complete --timeout 40m
          kubectl get rayjob tiny --output json | jq --exit-status '.status | .jobStatus == "SUCCEEDED" and (.failed // 0) == 0'
          sudo jq --exit-status --slurp 'map(select(.event == "started")) | length >= 2' "$RUN/events.jsonl"
          sudo jq --exit-status --slurp --argjson last "$STEPS" 'map(.step) == [range(1; $last + 1)]' "$RUN/metrics.jsonl"
          while [[ $(kubectl get pod --selector ray.io/cluster --output name) ]]; do sleep 5; done
      - name: Show what happened
        if: always()
        run: |
          kubectl describe rayjobs,pods || true
          kubectl --namespace kuberay logs deployment/kuberay-operator --tail 200 || true
          sudo grep --invert-match 'step=' "$RUN/job.log" || true
