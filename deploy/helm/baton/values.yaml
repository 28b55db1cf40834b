# Build the image from deploy/Dockerfile, and push it where the cluster can pull it.
image: baton:cpu
imagePullSecrets: []

model: HuggingFaceTB/SmolLM2-360M-Instruct
# Flags for the masters and the nodes alike, such as --revision=main.
args: []
# Variables for the masters and the nodes alike, as in a container's `env`. Gated models need HF_TOKEN.
env: []

# Whether a pod's first address is IPv6.
ipv6: false

# Give a value, or the name of a Secret with the key `cluster-token`. With neither, the chart makes one and keeps it.
clusterToken: {value: "", existingSecret: ""}
# Give a value, or the name of a Secret with the key `api-key`. With neither, the API needs no key.
apiKey: {value: "", existingSecret: ""}

# The volume for downloads, compiled kernels and packed weights. With an emptyDir, each new pod makes them again.
# For a claim: {emptyDir: null, persistentVolumeClaim: {claimName: NAME}}
home:
  emptyDir: {}

# Every role also takes image, env, resources, nodeSelector, tolerations, affinity, runtimeClassName, podAnnotations,
# volumes, volumeMounts and strategy.
configServer:
  resources:
    requests: {cpu: 50m, memory: 128Mi}

master:
  replicas: 1
  args: []
  shutdownTimeoutSeconds: 30
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 512Mi}

# What prefill, decode and unified have in common. A role's args and env are added to these; the rest overrides them.
nodes:
  args: []
  drainTimeoutSeconds: 30
  # A node takes its thread count and its KV pool's size from the limits. For GPUs, add nvidia.com/gpu: one for each rank.
  resources:
    limits: {cpu: "2", memory: 4Gi}

# With maxReplicas, a HorizontalPodAutoscaler follows baton_nodes_wanted, and replicas is its minimum.
prefill: {replicas: 1, maxReplicas: null, args: []}
decode: {replicas: 1, maxReplicas: null, args: []}
unified: {replicas: 0, maxReplicas: null, args: []}

networkPolicy:
  enabled: true
  # Who else may reach the masters, as in a policy's `from`. Add the ingress controller and Prometheus.
  clients:
    - podSelector: {}  # this namespace

# A ServiceMonitor, for the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# The dashboards as a ConfigMap, with the label that Grafana's sidecar looks for.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
