{{- if .Values.prometheusRule.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "prometheusRule needs serviceMonitor" }}
{{- end }}
{{- /* The ServiceMonitor names its job after the Service. */}}
{{- $release := printf "namespace=%q, job=\"%s-headless\"" .Release.Namespace (include "halfpipe.name" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "halfpipe.name" . }}
  labels:
    {{- include "halfpipe.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- regexReplaceAllLiteral `job(!=|=~)"[^"]*"` (.Files.Get "monitoring/alerts.yaml") $release | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "halfpipe.name" . }}-grafana
  labels:
    {{- include "halfpipe.labels" . | nindent 4 }}
    {{- with .Values.grafanaDashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  halfpipe.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
