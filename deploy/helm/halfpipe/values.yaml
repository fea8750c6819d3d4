image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: halfpipe
  # By default the chart's appVersion, with -cuda if gpus is not 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each has resident tensors of its own.
replicas: 1

persistence:
  # Gives each replica a claim for --data_dir, in a StatefulSet. If false, the replicas are a
  # Deployment, and lose their tensors when they restart.
  enabled: true
  # Three times the memory limit is ample. A StatefulSet cannot change these two afterwards.
  size: 12Gi
  # It must give a local or block volume, not a network file system. Empty: the cluster's default.
  storageClass: ""

# The server sizes its threads and its memory budget from the limits.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}

# nvidia.com/gpu for each replica. If not 0, the server gets --device=cuda.
gpus: 0

kernelCache:
  # With GPUs, any volume source that user 65532 may write, for --kernel_cache. Replicas may share
  # it. Empty: an emptyDir, which keeps compiled kernels while the pod lasts.
  volume: {}

weights:
  # Any volume source, such as {persistentVolumeClaim: {claimName: weights}}. Mounted read-only.
  volume: {}
  # PREFIX: a path in that volume, for --load.
  load: {}
  # f16 or bf16, for --load_dtype.
  dtype: ""

# NAME: a program's text, served as the named program NAME. A change restarts no pod.
programs: {}

tls:
  # A Secret with tls.crt and tls.key. Empty: plain text.
  secret: ""
  # That Secret's key for the authority that signed tls.crt. Empty: a public authority.
  caKey: ca.crt
  # A name in tls.crt, for the probes to check. By default SERVICE.NAMESPACE.svc.
  serverName: ""
  # For mutual TLS: a Secret whose ca.crt signs the clients, with a client's tls.crt and tls.key
  # for the probes.
  clientSecret: ""

tokens:
  # A Secret whose key `tokens` holds the accepted bearer tokens, one a line. Empty: the chart makes
  # the Secret NAME-token and keeps it across upgrades, unless tls.clientSecret or allowAnonymous is
  # set. Give your own if you deploy with `helm template`, which makes a new token each time.
  secret: ""

# Serves anything that can reach the Service, with no token or client certificate.
allowAnonymous: false

# How long loading may take, and how long running calls get after SIGTERM.
startupSeconds: 600
drainSeconds: 20

# More of the server's flags, such as --max_run_time=1m.
extraArgs: []

service:
  type: ClusterIP
  port: 50051
  annotations: {}

disruptionBudget:
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilization: 70

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  labels: {}

prometheusRule:
  # The alerts of monitoring/alerts.yaml, for this release. Needs serviceMonitor.
  enabled: false
  labels: {}

grafanaDashboard:
  # monitoring/dashboard.json in a ConfigMap, which Grafana's sidecar finds by these labels. One
  # shows every release.
  enabled: false
  labels: {grafana_dashboard: "1"}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
