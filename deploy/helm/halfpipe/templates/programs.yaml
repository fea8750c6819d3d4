{{- /* Made even when it is empty, so that adding the first program restarts no pod. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "halfpipe.name" . }}
  labels: {{- include "halfpipe.labels" . | nindent 4 }}
data:
  {{- range $name, $text := .Values.programs }}
  {{ print $name ".hp" | quote }}: {{ toJson $text }}
  {{- end }}
