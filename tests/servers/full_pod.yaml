# A valid pod template with the fields that sites set. test_kubernetes.py spoils each of them in turn.
metadata:
  labels: {example.com/team: llm}
  annotations: {example.com/note: any text}
spec:
  terminationGracePeriodSeconds: 60
  activeDeadlineSeconds: 600
  restartPolicy: Never
  dnsPolicy: ClusterFirst
  hostIPC: false
  hostname: one
  subdomain: all
  serviceAccountName: default
  imagePullSecrets: [{name: registry}]
  nodeSelector: {example.com/pool: trainium}
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    supplementalGroups: [5]
    seccompProfile: {type: RuntimeDefault}
  tolerations:
    - {key: example.com/team, operator: Equal, value: llm, effect: NoExecute, tolerationSeconds: 30}
    - {key: example.com/device, operator: Exists}
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: zone, operator: In, values: [a]}]
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 10
          podAffinityTerm:
            topologyKey: zone
            labelSelector:
              matchLabels: {app: a}
              matchExpressions: [{key: app, operator: Exists}]
  volumes:
    - {name: claim, persistentVolumeClaim: {claimName: shared, readOnly: false}}
    - {name: memory, emptyDir: {sizeLimit: 1Gi}}
    - {name: host, hostPath: {path: /fsx, type: Directory}}
    - {name: nfs, nfs: {server: server, path: /export}}
    - {name: keys, secret: {secretName: keys, defaultMode: 256, items: [{key: a, path: b, mode: 256}]}}
    - {name: files, configMap: {name: files}}
  initContainers:
    - {name: first, image: "image:1"}
  containers:
    - name: main
      image: example.com:5000/team/image:1
      imagePullPolicy: Always
      command: [sleep]
      ports: [{name: metrics, containerPort: 8080, protocol: TCP}]
      env:
        - {name: PLAIN, value: text}
        - {name: KEY, valueFrom: {secretKeyRef: {name: keys, key: a, optional: true}}}
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      envFrom:
        - secretRef: {name: keys}
        - configMapRef: {name: proxy}
      resources:
        requests: {cpu: 500m, memory: 1Gi, example.com/device: "2", hugepages-2Mi: 4Mi}
        limits: {cpu: "1", memory: 2Gi, example.com/device: "2", hugepages-2Mi: 4Mi}
      securityContext: {allowPrivilegeEscalation: false, privileged: false, capabilities: {drop: [ALL]}}
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 5, failureThreshold: 3}
      lifecycle: {postStart: {exec: {command: ["true"]}}}
      volumeMounts:
        - {name: claim, mountPath: /shared, subPath: team}
        - {name: memory, mountPath: /dev/shm, mountPropagation: None}
