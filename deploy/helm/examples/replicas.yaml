# A named program on replicas that scale with load, behind TLS and tokens.
autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
# They store nothing, so they need no claims.
persistence: {enabled: false}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
tls: {secret: halfpipe-tls}
tokens: {secret: halfpipe-tokens}
weights:
  volume:
    persistentVolumeClaim: {claimName: weights, readOnly: true}
  load:
    model: model.safetensors
  dtype: f16
programs:
  project: |
    x: f16[B, 4]
    y = gelu(x @ model.weight.T)
extraArgs: [--max_run_time=1m]
