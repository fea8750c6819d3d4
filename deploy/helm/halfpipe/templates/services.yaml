apiVersion: v1
kind: Service
metadata:
  name: {{ include "halfpipe.name" . }}
  labels: {{- include "halfpipe.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "halfpipe.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      appProtocol: {{ empty .Values.tls.secret | ternary "grpc" "tls" }}
---
# Resolves to every ready replica, for clients that balance. Metrics are only here, so that a
# LoadBalancer above does not publish them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "halfpipe.name" . }}-headless
  labels:
    {{- include "halfpipe.labels" . | nindent 4 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector: {{- include "halfpipe.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9090, targetPort: metrics}
