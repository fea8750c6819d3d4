# One GPU, with a checkpoint from a volume.
gpus: 1
resources:
  requests: {cpu: "4", memory: 32Gi}
  limits: {cpu: "4", memory: 32Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
weights:
  volume:
    persistentVolumeClaim: {claimName: weights, readOnly: true}
  load:
    model: model.safetensors
  dtype: f16
