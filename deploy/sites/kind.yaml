# Pods that are small enough for a trial with the tiny recipe on kind, for: trainer render kuberay --patch THIS_FILE
head:
  spec:
    containers:
      - name: ray-head
        resources:
          requests: {cpu: 500m, memory: 2Gi}
          limits: {cpu: 2, memory: 4Gi}

worker:
  spec:
    containers:
      - name: ray-worker
        resources:
          requests: {cpu: 500m, memory: 2Gi}
          limits: {cpu: 2, memory: 4Gi}
