# Fields of core.yaml for which Kubernetes accepts less than their type says. fields.py explains the notation.
ObjectMeta:
  name: dns name
  namespace: dns label
  labels: map of label key to label value
  annotations: map of annotation key to text
  finalizers: list of label key
PodSpec:
  activeDeadlineSeconds: 1 to 2147483647
  hostname: dns label
  subdomain: dns label
  nodeName: dns name
  nodeSelector: map of label key to label value
  priorityClassName: dns name
  runtimeClassName: dns name
  serviceAccount: dns name
  serviceAccountName: dns name
Container:
  name: required dns label
  image: required image
ContainerPort:
  name: port name
  containerPort: required 1 to 65535
  hostPort: 0 to 65535
Probe:
  initialDelaySeconds: 0 to 2147483647
  periodSeconds: 0 to 2147483647
  timeoutSeconds: 0 to 2147483647
  successThreshold: 0 to 2147483647
  failureThreshold: 0 to 2147483647
ExecAction:
  command: required list of text
ResourceRequirements:
  limits: map of resource name to quantity
  requests: map of resource name to quantity
EnvVar:
  name: required variable name
ObjectFieldSelector:
  fieldPath: required pod field
SecretEnvSource:
  name: required dns name
ConfigMapEnvSource:
  name: required dns name
SecretKeySelector:
  name: required dns name
  key: required file name
ConfigMapKeySelector:
  name: required dns name
  key: required file name
LocalObjectReference:
  name: dns name
Volume:
  name: required dns label
VolumeMount:
  mountPath: required absolute path
  subPath: inner path
PersistentVolumeClaimVolumeSource:
  claimName: required dns name
ConfigMapVolumeSource:
  name: required dns name
  defaultMode: 0 to 511
SecretVolumeSource:
  secretName: required dns name
  defaultMode: 0 to 511
ProjectedVolumeSource:
  defaultMode: 0 to 511
KeyToPath:
  path: required inner path
  mode: 0 to 511
HostPathVolumeSource:
  path: required host path
NFSVolumeSource:
  path: required absolute path
PodSecurityContext:
  runAsUser: 0 to 2147483647
  runAsGroup: 0 to 2147483647
  fsGroup: 0 to 2147483647
  supplementalGroups: list of 0 to 2147483647
SecurityContext:
  runAsUser: 0 to 2147483647
  runAsGroup: 0 to 2147483647
Toleration:
  key: label key
  value: label value
NodeSelectorRequirement:
  key: required label key
  values: list of label value
LabelSelector:
  matchLabels: map of label key to label value
LabelSelectorRequirement:
  key: required label key
  operator: required one of In, NotIn, Exists, DoesNotExist
  values: list of label value
PodAffinityTerm:
  topologyKey: required label key
PreferredSchedulingTerm:
  weight: required 1 to 100
WeightedPodAffinityTerm:
  weight: required 1 to 100
TopologySpreadConstraint:
  maxSkew: required 1 to 2147483647
