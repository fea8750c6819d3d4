{{- if include "halfpipe.makesToken" . -}}
{{- $name := include "halfpipe.tokenSecret" . -}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "halfpipe.labels" . | nindent 4 }}
data:
  # An upgrade keeps the tokens that clients already have.
  tokens: {{ dig "data" "tokens" (randAlphaNum 43 | b64enc) $installed | quote }}
{{- end }}
