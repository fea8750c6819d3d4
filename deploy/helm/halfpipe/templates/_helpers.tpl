{{/* Short enough for a Service's name with -headless after it. */}}
{{- define "halfpipe.name" -}}
{{- ternary .Release.Name (printf "%s-halfpipe" .Release.Name) (contains "halfpipe" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "halfpipe.kind" -}}
{{ ternary "StatefulSet" "Deployment" .Values.persistence.enabled }}
{{- end }}

{{/* A StatefulSet's pods get a label with its name and 11 more characters. */}}
{{- define "halfpipe.workloadName" -}}
{{ include "halfpipe.name" . | trunc (ternary 52 54 .Values.persistence.enabled) | trimSuffix "-" }}
{{- end }}

{{- define "halfpipe.selector" -}}
app.kubernetes.io/name: halfpipe
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "halfpipe.labels" -}}
{{ include "halfpipe.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Empty, unless the chart has to make a token, because nothing else says who may call. */}}
{{- define "halfpipe.makesToken" -}}
{{- if not (or .Values.tokens.secret .Values.tls.clientSecret .Values.allowAnonymous) }}true{{ end -}}
{{- end }}

{{/* Empty if calls need no token. */}}
{{- define "halfpipe.tokenSecret" -}}
{{- if include "halfpipe.makesToken" . }}{{ include "halfpipe.name" . }}-token{{ else }}{{ .Values.tokens.secret }}{{ end -}}
{{- end }}

{{/* The kubelet's own gRPC probe does not speak TLS, so the CLI asks. */}}
{{- define "halfpipe.probe" -}}
timeoutSeconds: 6
exec:
  command:
    - halfpipe
    - health
    - --server=127.0.0.1:50051
    - --timeout=5s
    {{- with .Values.tls }}
    {{- if .secret }}
    - --tls_server_name={{ .serverName | default (printf "%s.%s.svc" (include "halfpipe.name" $) $.Release.Namespace) }}
    {{- if .caKey }}
    - --tls_ca=/srv/tls/{{ .caKey }}
    {{- end }}
    {{- end }}
    {{- if .clientSecret }}
    - --tls_cert=/srv/client-tls/tls.crt
    - --tls_key=/srv/client-tls/tls.key
    {{- end }}
    {{- end }}
{{- end }}

{{/* Each volume's source, by the name under which it is mounted in /srv. */}}
{{- define "halfpipe.volumes" -}}
{{- with .Values.weights.volume }}
weights: {{ toJson . }}
{{- end }}
{{- if .Values.gpus }}
kernels: {{ .Values.kernelCache.volume | default (dict "emptyDir" (dict "sizeLimit" "512Mi")) | toJson }}
{{- end }}
programs: {configMap: {name: {{ include "halfpipe.name" . }}}}
{{- range $name, $secret := dict "tls" .Values.tls.secret "client-tls" .Values.tls.clientSecret "tokens" (include "halfpipe.tokenSecret" .) }}
{{- if $secret }}
{{ $name }}: {secret: {secretName: {{ quote $secret }}}}
{{- end }}
{{- end }}
{{- end }}
