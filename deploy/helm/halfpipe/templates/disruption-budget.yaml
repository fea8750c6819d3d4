apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "halfpipe.name" . }}
  labels: {{- include "halfpipe.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "halfpipe.selector" . | nindent 6 }}
