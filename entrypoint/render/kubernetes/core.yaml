# Do not edit. `python -m tests.support.kubernetes_fields` writes this from Kubernetes' API server.
AWSElasticBlockStoreVolumeSource:
  fsType: text
  partition: -2147483648 to 2147483647
  readOnly: boolean
  volumeID: required text
Affinity:
  nodeAffinity: NodeAffinity
  podAffinity: PodAffinity
  podAntiAffinity: PodAntiAffinity
AppArmorProfile:
  localhostProfile: text
  type: required one of Localhost, RuntimeDefault, Unconfined
AzureDiskVolumeSource:
  cachingMode: one of None, ReadOnly, ReadWrite
  diskName: required text
  diskURI: required text
  fsType: text
  kind: one of Dedicated, Managed, Shared
  readOnly: boolean
AzureFileVolumeSource:
  readOnly: boolean
  secretName: required text
  shareName: required text
CSIVolumeSource:
  driver: required text
  fsType: text
  nodePublishSecretRef: LocalObjectReference
  readOnly: boolean
  volumeAttributes: map of text to text
Capabilities:
  add: list of text
  drop: list of text
CephFSVolumeSource:
  monitors: required list of text
  path: text
  readOnly: boolean
  secretFile: text
  secretRef: LocalObjectReference
  user: text
CinderVolumeSource:
  fsType: text
  readOnly: boolean
  secretRef: LocalObjectReference
  volumeID: required text
ClientIPConfig:
  timeoutSeconds: -2147483648 to 2147483647
ClusterTrustBundleProjection:
  labelSelector: LabelSelector
  name: text
  optional: boolean
  path: required text
  signerName: text
Condition:
  lastTransitionTime: required text
  message: required text
  observedGeneration: -9223372036854775808 to 9223372036854775807
  reason: required text
  status: required text
  type: required text
ConfigMapEnvSource:
  name: text
  optional: boolean
ConfigMapKeySelector:
  key: required text
  name: text
  optional: boolean
ConfigMapProjection:
  items: list of KeyToPath
  name: text
  optional: boolean
ConfigMapVolumeSource:
  defaultMode: -2147483648 to 2147483647
  items: list of KeyToPath
  name: text
  optional: boolean
Container:
  args: list of text
  command: list of text
  env: list of EnvVar
  envFrom: list of EnvFromSource
  image: text
  imagePullPolicy: one of Always, IfNotPresent, Never
  lifecycle: Lifecycle
  livenessProbe: Probe
  name: required text
  ports: list of ContainerPort
  readinessProbe: Probe
  resizePolicy: list of ContainerResizePolicy
  resources: ResourceRequirements
  restartPolicy: text
  restartPolicyRules: list of ContainerRestartRule
  securityContext: SecurityContext
  startupProbe: Probe
  stdin: boolean
  stdinOnce: boolean
  terminationMessagePath: text
  terminationMessagePolicy: one of FallbackToLogsOnError, File
  tty: boolean
  volumeDevices: list of VolumeDevice
  volumeMounts: list of VolumeMount
  workingDir: text
ContainerPort:
  containerPort: required -2147483648 to 2147483647
  hostIP: text
  hostPort: -2147483648 to 2147483647
  name: text
  protocol: one of SCTP, TCP, UDP
ContainerResizePolicy:
  resourceName: required text
  restartPolicy: required text
ContainerRestartRule:
  action: required text
  exitCodes: ContainerRestartRuleOnExitCodes
ContainerRestartRuleOnExitCodes:
  operator: required text
  values: list of -2147483648 to 2147483647
DownwardAPIProjection:
  items: list of DownwardAPIVolumeFile
DownwardAPIVolumeFile:
  fieldRef: ObjectFieldSelector
  mode: -2147483648 to 2147483647
  path: required text
  resourceFieldRef: ResourceFieldSelector
DownwardAPIVolumeSource:
  defaultMode: -2147483648 to 2147483647
  items: list of DownwardAPIVolumeFile
EmptyDirVolumeSource:
  medium: text
  sizeLimit: quantity
EnvFromSource:
  configMapRef: ConfigMapEnvSource
  prefix: text
  secretRef: SecretEnvSource
EnvVar:
  name: required text
  value: text
  valueFrom: EnvVarSource
EnvVarSource:
  configMapKeyRef: ConfigMapKeySelector
  fieldRef: ObjectFieldSelector
  fileKeyRef: FileKeySelector
  resourceFieldRef: ResourceFieldSelector
  secretKeyRef: SecretKeySelector
EphemeralContainer:
  args: list of text
  command: list of text
  env: list of EnvVar
  envFrom: list of EnvFromSource
  image: text
  imagePullPolicy: one of Always, IfNotPresent, Never
  lifecycle: Lifecycle
  livenessProbe: Probe
  name: required text
  ports: list of ContainerPort
  readinessProbe: Probe
  resizePolicy: list of ContainerResizePolicy
  resources: ResourceRequirements
  restartPolicy: text
  restartPolicyRules: list of ContainerRestartRule
  securityContext: SecurityContext
  startupProbe: Probe
  stdin: boolean
  stdinOnce: boolean
  targetContainerName: text
  terminationMessagePath: text
  terminationMessagePolicy: one of FallbackToLogsOnError, File
  tty: boolean
  volumeDevices: list of VolumeDevice
  volumeMounts: list of VolumeMount
  workingDir: text
EphemeralVolumeSource:
  volumeClaimTemplate: PersistentVolumeClaimTemplate
ExecAction:
  command: list of text
FCVolumeSource:
  fsType: text
  lun: -2147483648 to 2147483647
  readOnly: boolean
  targetWWNs: list of text
  wwids: list of text
FieldsV1: {}
FileKeySelector:
  key: required text
  optional: boolean
  path: required text
  volumeName: required text
FlexVolumeSource:
  driver: required text
  fsType: text
  options: map of text to text
  readOnly: boolean
  secretRef: LocalObjectReference
FlockerVolumeSource:
  datasetName: text
  datasetUUID: text
GCEPersistentDiskVolumeSource:
  fsType: text
  partition: -2147483648 to 2147483647
  pdName: required text
  readOnly: boolean
GRPCAction:
  port: required -2147483648 to 2147483647
  service: text
GitRepoVolumeSource:
  directory: text
  repository: required text
  revision: text
GlusterfsVolumeSource:
  endpoints: required text
  path: required text
  readOnly: boolean
HTTPGetAction:
  host: text
  httpHeaders: list of HTTPHeader
  path: text
  port: required port or name
  scheme: one of HTTP, HTTPS
HTTPHeader:
  name: required text
  value: required text
HostAlias:
  hostnames: list of text
  ip: required text
HostPathVolumeSource:
  path: required text
  type: one of BlockDevice, CharDevice, Directory, DirectoryOrCreate, File, FileOrCreate, Socket
IPBlock:
  cidr: required text
  except: list of text
ISCSIVolumeSource:
  chapAuthDiscovery: boolean
  chapAuthSession: boolean
  fsType: text
  initiatorName: text
  iqn: required text
  iscsiInterface: text
  lun: required -2147483648 to 2147483647
  portals: list of text
  readOnly: boolean
  secretRef: LocalObjectReference
  targetPortal: required text
ImageVolumeSource:
  pullPolicy: one of Always, IfNotPresent, Never
  reference: text
KeyToPath:
  key: required text
  mode: -2147483648 to 2147483647
  path: required text
LabelSelector:
  matchExpressions: list of LabelSelectorRequirement
  matchLabels: map of text to text
LabelSelectorRequirement:
  key: required text
  operator: required text
  values: list of text
Lifecycle:
  postStart: LifecycleHandler
  preStop: LifecycleHandler
  stopSignal: one of SIGABRT, SIGALRM, SIGBUS, SIGCHLD, SIGCLD, SIGCONT, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGIO, SIGIOT, SIGKILL, SIGPIPE, SIGPOLL, SIGPROF, SIGPWR, SIGQUIT, SIGRTMAX, SIGRTMAX-1, SIGRTMAX-10, SIGRTMAX-11, SIGRTMAX-12, SIGRTMAX-13, SIGRTMAX-14, SIGRTMAX-2, SIGRTMAX-3, SIGRTMAX-4, SIGRTMAX-5, SIGRTMAX-6, SIGRTMAX-7, SIGRTMAX-8, SIGRTMAX-9, SIGRTMIN, SIGRTMIN+1, SIGRTMIN+10, SIGRTMIN+11, SIGRTMIN+12, SIGRTMIN+13, SIGRTMIN+14, SIGRTMIN+15, SIGRTMIN+2, SIGRTMIN+3, SIGRTMIN+4, SIGRTMIN+5, SIGRTMIN+6, SIGRTMIN+7, SIGRTMIN+8, SIGRTMIN+9, SIGSEGV, SIGSTKFLT, SIGSTOP, SIGSYS, SIGTERM, SIGTRAP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH, SIGXCPU, SIGXFSZ
LifecycleHandler:
  exec: ExecAction
  httpGet: HTTPGetAction
  sleep: SleepAction
  tcpSocket: TCPSocketAction
LoadBalancerIngress:
  hostname: text
  ip: text
  ipMode: text
  ports: list of PortStatus
LoadBalancerStatus:
  ingress: list of LoadBalancerIngress
LocalObjectReference:
  name: text
ManagedFieldsEntry:
  apiVersion: text
  fieldsType: text
  fieldsV1: FieldsV1
  manager: text
  operation: text
  subresource: text
  time: text
NFSVolumeSource:
  path: required text
  readOnly: boolean
  server: required text
NetworkPolicyEgressRule:
  ports: list of NetworkPolicyPort
  to: list of NetworkPolicyPeer
NetworkPolicyIngressRule:
  from: list of NetworkPolicyPeer
  ports: list of NetworkPolicyPort
NetworkPolicyPeer:
  ipBlock: IPBlock
  namespaceSelector: LabelSelector
  podSelector: LabelSelector
NetworkPolicyPort:
  endPort: -2147483648 to 2147483647
  port: port or name
  protocol: one of SCTP, TCP, UDP
NetworkPolicySpec:
  egress: list of NetworkPolicyEgressRule
  ingress: list of NetworkPolicyIngressRule
  podSelector: LabelSelector
  policyTypes: list of one of Egress, Ingress
NodeAffinity:
  preferredDuringSchedulingIgnoredDuringExecution: list of PreferredSchedulingTerm
  requiredDuringSchedulingIgnoredDuringExecution: NodeSelector
NodeSelector:
  nodeSelectorTerms: required list of NodeSelectorTerm
NodeSelectorRequirement:
  key: required text
  operator: required one of DoesNotExist, Exists, Gt, In, Lt, NotIn
  values: list of text
NodeSelectorTerm:
  matchExpressions: list of NodeSelectorRequirement
  matchFields: list of NodeSelectorRequirement
ObjectFieldSelector:
  apiVersion: text
  fieldPath: required text
ObjectMeta:
  annotations: map of text to text
  creationTimestamp: text
  deletionGracePeriodSeconds: -9223372036854775808 to 9223372036854775807
  deletionTimestamp: text
  finalizers: list of text
  generateName: text
  generation: -9223372036854775808 to 9223372036854775807
  labels: map of text to text
  managedFields: list of ManagedFieldsEntry
  name: text
  namespace: text
  ownerReferences: list of OwnerReference
  resourceVersion: text
  selfLink: text
  uid: text
OwnerReference:
  apiVersion: required text
  blockOwnerDeletion: boolean
  controller: boolean
  kind: required text
  name: required text
  uid: required text
PersistentVolumeClaimSpec:
  accessModes: list of one of ReadOnlyMany, ReadWriteMany, ReadWriteOnce, ReadWriteOncePod
  dataSource: TypedLocalObjectReference
  dataSourceRef: TypedObjectReference
  resources: VolumeResourceRequirements
  selector: LabelSelector
  storageClassName: text
  volumeAttributesClassName: text
  volumeMode: one of Block, Filesystem
  volumeName: text
PersistentVolumeClaimTemplate:
  metadata: ObjectMeta
  spec: required PersistentVolumeClaimSpec
PersistentVolumeClaimVolumeSource:
  claimName: required text
  readOnly: boolean
PhotonPersistentDiskVolumeSource:
  fsType: text
  pdID: required text
PodAffinity:
  preferredDuringSchedulingIgnoredDuringExecution: list of WeightedPodAffinityTerm
  requiredDuringSchedulingIgnoredDuringExecution: list of PodAffinityTerm
PodAffinityTerm:
  labelSelector: LabelSelector
  matchLabelKeys: list of text
  mismatchLabelKeys: list of text
  namespaceSelector: LabelSelector
  namespaces: list of text
  topologyKey: required text
PodAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution: list of WeightedPodAffinityTerm
  requiredDuringSchedulingIgnoredDuringExecution: list of PodAffinityTerm
PodCertificateProjection:
  certificateChainPath: text
  credentialBundlePath: text
  keyPath: text
  keyType: required text
  maxExpirationSeconds: -2147483648 to 2147483647
  signerName: required text
PodDNSConfig:
  nameservers: list of text
  options: list of PodDNSConfigOption
  searches: list of text
PodDNSConfigOption:
  name: text
  value: text
PodOS:
  name: required text
PodReadinessGate:
  conditionType: required text
PodResourceClaim:
  name: required text
  resourceClaimName: text
  resourceClaimTemplateName: text
PodSchedulingGate:
  name: required text
PodSecurityContext:
  appArmorProfile: AppArmorProfile
  fsGroup: -9223372036854775808 to 9223372036854775807
  fsGroupChangePolicy: one of Always, OnRootMismatch
  runAsGroup: -9223372036854775808 to 9223372036854775807
  runAsNonRoot: boolean
  runAsUser: -9223372036854775808 to 9223372036854775807
  seLinuxChangePolicy: text
  seLinuxOptions: SELinuxOptions
  seccompProfile: SeccompProfile
  supplementalGroups: list of -9223372036854775808 to 9223372036854775807
  supplementalGroupsPolicy: one of Merge, Strict
  sysctls: list of Sysctl
  windowsOptions: WindowsSecurityContextOptions
PodSpec:
  activeDeadlineSeconds: -9223372036854775808 to 9223372036854775807
  affinity: Affinity
  automountServiceAccountToken: boolean
  containers: required list of Container
  dnsConfig: PodDNSConfig
  dnsPolicy: one of ClusterFirst, ClusterFirstWithHostNet, Default, None
  enableServiceLinks: boolean
  ephemeralContainers: list of EphemeralContainer
  hostAliases: list of HostAlias
  hostIPC: boolean
  hostNetwork: boolean
  hostPID: boolean
  hostUsers: boolean
  hostname: text
  hostnameOverride: text
  imagePullSecrets: list of LocalObjectReference
  initContainers: list of Container
  nodeName: text
  nodeSelector: map of text to text
  os: PodOS
  overhead: map of text to quantity
  preemptionPolicy: one of Never, PreemptLowerPriority
  priority: -2147483648 to 2147483647
  priorityClassName: text
  readinessGates: list of PodReadinessGate
  resourceClaims: list of PodResourceClaim
  resources: ResourceRequirements
  restartPolicy: one of Always, Never, OnFailure
  runtimeClassName: text
  schedulerName: text
  schedulingGates: list of PodSchedulingGate
  securityContext: PodSecurityContext
  serviceAccount: text
  serviceAccountName: text
  setHostnameAsFQDN: boolean
  shareProcessNamespace: boolean
  subdomain: text
  terminationGracePeriodSeconds: -9223372036854775808 to 9223372036854775807
  tolerations: list of Toleration
  topologySpreadConstraints: list of TopologySpreadConstraint
  volumes: list of Volume
PortStatus:
  error: text
  port: required -2147483648 to 2147483647
  protocol: required one of SCTP, TCP, UDP
PortworxVolumeSource:
  fsType: text
  readOnly: boolean
  volumeID: required text
PreferredSchedulingTerm:
  preference: required NodeSelectorTerm
  weight: required -2147483648 to 2147483647
Probe:
  exec: ExecAction
  failureThreshold: -2147483648 to 2147483647
  grpc: GRPCAction
  httpGet: HTTPGetAction
  initialDelaySeconds: -2147483648 to 2147483647
  periodSeconds: -2147483648 to 2147483647
  successThreshold: -2147483648 to 2147483647
  tcpSocket: TCPSocketAction
  terminationGracePeriodSeconds: -9223372036854775808 to 9223372036854775807
  timeoutSeconds: -2147483648 to 2147483647
ProjectedVolumeSource:
  defaultMode: -2147483648 to 2147483647
  sources: list of VolumeProjection
QuobyteVolumeSource:
  group: text
  readOnly: boolean
  registry: required text
  tenant: text
  user: text
  volume: required text
RBDVolumeSource:
  fsType: text
  image: required text
  keyring: text
  monitors: required list of text
  pool: text
  readOnly: boolean
  secretRef: LocalObjectReference
  user: text
ResourceClaim:
  name: required text
  request: text
ResourceFieldSelector:
  containerName: text
  divisor: quantity
  resource: required text
ResourceRequirements:
  claims: list of ResourceClaim
  limits: map of text to quantity
  requests: map of text to quantity
SELinuxOptions:
  level: text
  role: text
  type: text
  user: text
ScaleIOVolumeSource:
  fsType: text
  gateway: required text
  protectionDomain: text
  readOnly: boolean
  secretRef: required LocalObjectReference
  sslEnabled: boolean
  storageMode: text
  storagePool: text
  system: required text
  volumeName: text
SeccompProfile:
  localhostProfile: text
  type: required one of Localhost, RuntimeDefault, Unconfined
SecretEnvSource:
  name: text
  optional: boolean
SecretKeySelector:
  key: required text
  name: text
  optional: boolean
SecretProjection:
  items: list of KeyToPath
  name: text
  optional: boolean
SecretVolumeSource:
  defaultMode: -2147483648 to 2147483647
  items: list of KeyToPath
  optional: boolean
  secretName: text
SecurityContext:
  allowPrivilegeEscalation: boolean
  appArmorProfile: AppArmorProfile
  capabilities: Capabilities
  privileged: boolean
  procMount: one of Default, Unmasked
  readOnlyRootFilesystem: boolean
  runAsGroup: -9223372036854775808 to 9223372036854775807
  runAsNonRoot: boolean
  runAsUser: -9223372036854775808 to 9223372036854775807
  seLinuxOptions: SELinuxOptions
  seccompProfile: SeccompProfile
  windowsOptions: WindowsSecurityContextOptions
Service:
  apiVersion: text
  kind: text
  metadata: ObjectMeta
  spec: ServiceSpec
  status: ServiceStatus
ServiceAccountTokenProjection:
  audience: text
  expirationSeconds: -9223372036854775808 to 9223372036854775807
  path: required text
ServicePort:
  appProtocol: text
  name: text
  nodePort: -2147483648 to 2147483647
  port: required -2147483648 to 2147483647
  protocol: one of SCTP, TCP, UDP
  targetPort: port or name
ServiceSpec:
  allocateLoadBalancerNodePorts: boolean
  clusterIP: text
  clusterIPs: list of text
  externalIPs: list of text
  externalName: text
  externalTrafficPolicy: one of Cluster, Local
  healthCheckNodePort: -2147483648 to 2147483647
  internalTrafficPolicy: one of Cluster, Local
  ipFamilies: list of one of IPv4, IPv6
  ipFamilyPolicy: one of PreferDualStack, RequireDualStack, SingleStack
  loadBalancerClass: text
  loadBalancerIP: text
  loadBalancerSourceRanges: list of text
  ports: list of ServicePort
  publishNotReadyAddresses: boolean
  selector: map of text to text
  sessionAffinity: one of ClientIP, None
  sessionAffinityConfig: SessionAffinityConfig
  trafficDistribution: text
  type: one of ClusterIP, ExternalName, LoadBalancer, NodePort
ServiceStatus:
  conditions: list of Condition
  loadBalancer: LoadBalancerStatus
SessionAffinityConfig:
  clientIP: ClientIPConfig
SleepAction:
  seconds: required -9223372036854775808 to 9223372036854775807
StorageOSVolumeSource:
  fsType: text
  readOnly: boolean
  secretRef: LocalObjectReference
  volumeName: text
  volumeNamespace: text
Sysctl:
  name: required text
  value: required text
TCPSocketAction:
  host: text
  port: required port or name
Toleration:
  effect: one of NoExecute, NoSchedule, PreferNoSchedule
  key: text
  operator: one of Equal, Exists
  tolerationSeconds: -9223372036854775808 to 9223372036854775807
  value: text
TopologySpreadConstraint:
  labelSelector: LabelSelector
  matchLabelKeys: list of text
  maxSkew: required -2147483648 to 2147483647
  minDomains: -2147483648 to 2147483647
  nodeAffinityPolicy: one of Honor, Ignore
  nodeTaintsPolicy: one of Honor, Ignore
  topologyKey: required text
  whenUnsatisfiable: required one of DoNotSchedule, ScheduleAnyway
TypedLocalObjectReference:
  apiGroup: text
  kind: required text
  name: required text
TypedObjectReference:
  apiGroup: text
  kind: required text
  name: required text
  namespace: text
Volume:
  awsElasticBlockStore: AWSElasticBlockStoreVolumeSource
  azureDisk: AzureDiskVolumeSource
  azureFile: AzureFileVolumeSource
  cephfs: CephFSVolumeSource
  cinder: CinderVolumeSource
  configMap: ConfigMapVolumeSource
  csi: CSIVolumeSource
  downwardAPI: DownwardAPIVolumeSource
  emptyDir: EmptyDirVolumeSource
  ephemeral: EphemeralVolumeSource
  fc: FCVolumeSource
  flexVolume: FlexVolumeSource
  flocker: FlockerVolumeSource
  gcePersistentDisk: GCEPersistentDiskVolumeSource
  gitRepo: GitRepoVolumeSource
  glusterfs: GlusterfsVolumeSource
  hostPath: HostPathVolumeSource
  image: ImageVolumeSource
  iscsi: ISCSIVolumeSource
  name: required text
  nfs: NFSVolumeSource
  persistentVolumeClaim: PersistentVolumeClaimVolumeSource
  photonPersistentDisk: PhotonPersistentDiskVolumeSource
  portworxVolume: PortworxVolumeSource
  projected: ProjectedVolumeSource
  quobyte: QuobyteVolumeSource
  rbd: RBDVolumeSource
  scaleIO: ScaleIOVolumeSource
  secret: SecretVolumeSource
  storageos: StorageOSVolumeSource
  vsphereVolume: VsphereVirtualDiskVolumeSource
VolumeDevice:
  devicePath: required text
  name: required text
VolumeMount:
  mountPath: required text
  mountPropagation: one of Bidirectional, HostToContainer, None
  name: required text
  readOnly: boolean
  recursiveReadOnly: text
  subPath: text
  subPathExpr: text
VolumeProjection:
  clusterTrustBundle: ClusterTrustBundleProjection
  configMap: ConfigMapProjection
  downwardAPI: DownwardAPIProjection
  podCertificate: PodCertificateProjection
  secret: SecretProjection
  serviceAccountToken: ServiceAccountTokenProjection
VolumeResourceRequirements:
  limits: map of text to quantity
  requests: map of text to quantity
VsphereVirtualDiskVolumeSource:
  fsType: text
  storagePolicyID: text
  storagePolicyName: text
  volumePath: required text
WeightedPodAffinityTerm:
  podAffinityTerm: required PodAffinityTerm
  weight: required -2147483648 to 2147483647
WindowsSecurityContextOptions:
  gmsaCredentialSpec: text
  gmsaCredentialSpecName: text
  hostProcess: boolean
  runAsUserName: text
