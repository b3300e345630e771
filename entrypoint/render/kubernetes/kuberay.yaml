# The fields of KubeRay 1.7's RayJob and RayCluster, with the limits that its operator checks. fields.py explains the
# notation. tests/servers/test_kubernetes.py compares the names and types with KubeRay's definitions.
RayJobSpec:
  entrypoint: text
  entrypointNumCpus: number
  entrypointNumGpus: number
  entrypointResources: text
  runtimeEnvYAML: text
  jobId: text
  metadata: map of text to text
  rayClusterSpec: RayClusterSpec
  clusterSelector: map of text to text
  submissionMode: one of K8sJobMode, SidecarMode, HTTPMode, InteractiveMode
  submitterConfig: SubmitterConfig
  submitterPodTemplate: PodTemplate
  managedBy: one of ray.io/kuberay-operator, kueue.x-k8s.io/multikueue
  suspend: boolean
  backoffLimit: 0 to 2147483647
  activeDeadlineSeconds: 1 to 2147483647
  preRunningDeadlineSeconds: 1 to 2147483647
  shutdownAfterJobFinishes: boolean
  ttlSecondsAfterFinished: 0 to 2147483647
  deletionStrategy: DeletionStrategy
SubmitterConfig:
  backoffLimit: 0 to 2147483647
DeletionStrategy:
  onSuccess: DeletionPolicy
  onFailure: DeletionPolicy
  deletionRules: list of DeletionRule
DeletionPolicy:
  policy: one of DeleteCluster, DeleteWorkers, DeleteSelf, DeleteNone
DeletionRule:
  policy: required one of DeleteCluster, DeleteWorkers, DeleteSelf, DeleteNone
  condition: required DeletionCondition
DeletionCondition:
  jobStatus: one of SUCCEEDED, FAILED
  jobDeploymentStatus: one of Failed
  ttlSeconds: 0 to 2147483647

RayClusterSpec:
  rayVersion: text
  headGroupSpec: required HeadGroupSpec
  workerGroupSpecs: list of WorkerGroupSpec
  headServiceAnnotations: map of annotation key to text
  managedBy: one of ray.io/kuberay-operator, kueue.x-k8s.io/multikueue
  suspend: boolean
  upgradeStrategy: UpgradeStrategy
  authOptions: AuthOptions
  tlsOptions: TLSOptions
  networkPolicy: RayNetworkPolicy
  enableInTreeAutoscaling: boolean
  autoscalerOptions: AutoscalerOptions
  gcsFaultToleranceOptions: FaultToleranceOptions
  historyServerOptions: HistoryServerOptions
HeadGroupSpec:
  template: required PodTemplate
  rayStartParams: map of text to text
  resources: map of text to text
  labels: map of label key to label value
  serviceType: one of ClusterIP, NodePort, LoadBalancer, ExternalName
  headService: Service
  enableIngress: boolean
  ingressOptions: IngressOptions
WorkerGroupSpec:
  groupName: required group name
  template: required PodTemplate
  rayStartParams: map of text to text
  resources: map of text to text
  labels: map of label key to label value
  replicas: 0 to 2147483647
  minReplicas: required 0 to 2147483647
  maxReplicas: required 0 to 2147483647
  numOfHosts: 0 to 2147483647
  idleTimeoutSeconds: 0 to 2147483647
  priority: -2147483648 to 2147483647
  suspend: boolean
  scaleStrategy: ScaleStrategy
PodTemplate:
  metadata: PodMetadata
  spec: required PodSpec
PodMetadata:
  name: dns name
  namespace: dns label
  labels: map of label key to label value
  annotations: map of annotation key to text
  finalizers: list of label key
ScaleStrategy:
  workersToDelete: list of text
UpgradeStrategy:
  type: one of Recreate, None
AuthOptions:
  mode: one of token, disabled
  secretName: dns name
  enableK8sTokenAuth: boolean
TLSOptions:
  enabled: boolean
IngressOptions:
  host: text
  path: text
  pathType: one of Exact, Prefix, ImplementationSpecific
  tls: list of IngressTLS
IngressTLS:
  hosts: list of text
  secretName: dns name
RayNetworkPolicy:
  mode: one of DenyAll, DenyAllIngress, DenyAllEgress
  head: RayNetworkRules
  worker: RayNetworkRules
  workerGroups: list of RayGroupNetworkRules
RayNetworkRules:
  ingressRules: list of NetworkPolicyIngressRule
  egressRules: list of NetworkPolicyEgressRule
RayGroupNetworkRules:
  groupName: required dns label
  ingressRules: list of NetworkPolicyIngressRule
  egressRules: list of NetworkPolicyEgressRule
AutoscalerOptions:
  version: one of v1, v2
  upscalingMode: one of Default, Aggressive, Conservative
  idleTimeoutSeconds: 0 to 2147483647
  image: image
  imagePullPolicy: one of Always, IfNotPresent, Never
  command: list of text
  args: list of text
  env: list of EnvVar
  envFrom: list of EnvFromSource
  resources: ResourceRequirements
  securityContext: SecurityContext
  volumeMounts: list of VolumeMount
FaultToleranceOptions:
  backend: one of redis, rocksdb
  externalStorageNamespace: text
  redisAddress: text
  redisUsername: RedisCredential
  redisPassword: RedisCredential
  storage: FaultToleranceStorage
RedisCredential:
  value: text
  valueFrom: EnvVarSource
FaultToleranceStorage:
  claimName: dns name
  storageClassName: text
  accessModes: list of text
  size: quantity
  subPath: inner path
  deletionPolicy: one of DeleteWithCluster, Retain
HistoryServerOptions:
  collectorOptions: required CollectorOptions
CollectorOptions:
  image: image
  imagePullPolicy: one of Always, IfNotPresent, Never
  env: list of EnvVar
  resources: ResourceRequirements
