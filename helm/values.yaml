# docs/operate/deployment.md explains how these fit together, and examples/ has four whole files.

image:
  # Built from the repository's Dockerfile and pushed to a registry of yours.
  repository: tailrace
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []
  # The version of Ray in the image.
  rayVersion: 2.61.0

# A repository on the Hugging Face Hub, or a folder under /models. Give it, or `models`, or both.
model: ""
# cuda or cpu.
device: cuda
# GPUs in each worker pod. On a CPU, processes that share the pod's cores.
tensorParallelSize: 1
# Worker pods in each group.
pipelineParallelSize: 1
# Worker groups, each with a whole copy of the model. Autoscaling ignores it.
replicas: 1

autoscaling:
  enabled: false
  # With 0, an idle model gives its pods up.
  minReplicas: 1
  maxReplicas: 4

# How long streams may go on in a pod that is being removed.
drainSeconds: 60

# Other keys of docs/operate/configuration.md, such as max_model_len or downscale_delay_s.
args: {}

# More models, as in examples/rag.yaml, each with pods of its own. An entry may have its own device,
# tensorParallelSize, pipelineParallelSize, replicas, autoscaling, args and worker. With
# `sharesPodsWith: <an earlier entry's model>` it takes a part of that one's GPUs instead, and
# both need gpu_memory_utilization in their args.
models: []

# Secrets that exist in the release's namespace. An empty name leaves one out.
secrets:
  huggingFaceToken:
    name: ""
    key: token
  # Without it, the API is open to all who can reach it.
  apiKey:
    name: ""
    key: api-key
  # Its key must be auth_token. Without it, KubeRay makes a token for each cluster.
  rayToken:
    name: ""

# Mounted at /models in every pod: downloaded weights.
modelCache:
  # A ReadWriteMany claim. Without one, each new pod downloads the model.
  existingClaim: ""

# Mounted at /data in the head pod, as data_dir: uploaded files and batch jobs.
data:
  # With false, they are lost with the head pod.
  persistent: true
  # Without it, the chart makes a claim, which outlives the release.
  existingClaim: ""
  size: 20Gi
  storageClassName: ""
  # Set it for an existing claim too: ReadWriteOnce keeps head pods on one node during an upgrade.
  accessMode: ReadWriteOnce

# The head pod runs Ray's control plane and the routers.
head:
  cpus: 4
  memory: 8Gi
  sharedMemory: 1Gi
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A worker pod runs one pipeline stage of one group.
worker:
  cpus: 8
  memory: 32Gi
  # /dev/shm, which NCCL uses between a pod's GPUs. What is used counts against memory.
  sharedMemory: 8Gi
  gpuResource: nvidia.com/gpu
  # More devices for each pod, such as RDMA's: {rdma/hca_shared_devices_a: 1}.
  extraResources: {}
  runtimeClassName: ""
  annotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

# More variables for all pods, in Kubernetes' form: [{name: NCCL_DEBUG, value: INFO}].
env: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8000
  # KubeRay sets these only when it first makes the Service. Later, use `kubectl annotate`.
  annotations: {}

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  # Prefixes. /metrics needs no key, so it is not among them.
  paths: [/v1, /tokenize, /detokenize]
  # These are for ingress-nginx. Another controller needs its own, to the same effect.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"

networkPolicy:
  enabled: true
  # Who may reach the API, as NetworkPolicy peers. Empty means everyone.
  clients: []
  # KubeRay's operator, the one outsider that may reach Ray's dashboard.
  operator:
    # Empty means any namespace.
    namespace: ""
    labels:
      app.kubernetes.io/component: kuberay-operator

# The first two need the Prometheus Operator, and the third Grafana's dashboard sidecar.
monitoring:
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
