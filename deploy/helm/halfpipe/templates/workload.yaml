{{- if and .Values.weights.load (not .Values.weights.volume) }}
{{- fail "weights.load needs weights.volume" }}
{{- end }}
{{- if and .Values.tls.clientSecret (not .Values.tls.secret) }}
{{- fail "tls.clientSecret needs tls.secret" }}
{{- end }}
{{- if and .Values.allowAnonymous (or .Values.tokens.secret .Values.tls.clientSecret) }}
{{- fail "allowAnonymous contradicts tokens.secret and tls.clientSecret" }}
{{- end }}
{{- $volumes := include "halfpipe.volumes" . | fromYaml }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpus }}
{{- $resources = merge (dict "limits" (dict "nvidia.com/gpu" (int .Values.gpus))) $resources }}
{{- end -}}
apiVersion: apps/v1
kind: {{ include "halfpipe.kind" . }}
metadata:
  name: {{ include "halfpipe.workloadName" . }}
  labels: {{- include "halfpipe.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.persistence.enabled }}
  serviceName: {{ include "halfpipe.name" . }}-headless
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote .Values.persistence.size }}}}
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- else if .Values.gpus }}
  # A new replica may have to wait for an old one's GPU.
  strategy:
    rollingUpdate: {maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "halfpipe.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "halfpipe.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and time to exit.
      terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        {{- if .Values.persistence.enabled }}
        # Makes a new claim writable, and leaves the data directory's own modes alone afterwards.
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: halfpipe
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (empty .Values.gpus | ternary "" "-cuda")) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [halfpipe-server]
          args:
            - --listen=0.0.0.0:50051
            - --metrics_listen=0.0.0.0:9090
            - --device={{ empty .Values.gpus | ternary "cpu" "cuda" }}
            {{- if .Values.gpus }}
            - --kernel_cache=/srv/kernels
            {{- end }}
            {{- if .Values.persistence.enabled }}
            - --data_dir=/srv/data/halfpipe
            {{- end }}
            - --drain_time={{ int .Values.drainSeconds }}s
            {{- $loads := list }}
            {{- range $prefix, $path := .Values.weights.load }}
            {{- $loads = append $loads (printf "%s=/srv/weights/%s" $prefix $path) }}
            {{- end }}
            {{- with $loads }}
            - {{ join "," . | print "--load=" | quote }}
            {{- end }}
            {{- with .Values.weights.dtype }}
            - --load_dtype={{ . }}
            {{- end }}
            - --programs=/srv/programs
            {{- if .Values.tls.secret }}
            - --tls_cert=/srv/tls/tls.crt
            - --tls_key=/srv/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientSecret }}
            - --tls_client_ca=/srv/client-tls/ca.crt
            {{- end }}
            {{- if include "halfpipe.tokenSecret" . }}
            - --token_file=/srv/tokens/tokens
            {{- end }}
            {{- if .Values.allowAnonymous }}
            - --allow_anonymous
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            {{- include "halfpipe.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            {{- include "halfpipe.probe" . | nindent 12 }}
            periodSeconds: 5
          # Patient, since a restart is slow and loses the tensors that have a ttl.
          livenessProbe:
            {{- include "halfpipe.probe" . | nindent 12 }}
                - liveness
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Lets the Services drop this replica before it refuses calls.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- if or $volumes .Values.persistence.enabled }}
          volumeMounts:
            {{- if .Values.persistence.enabled }}
            - {name: data, mountPath: /srv/data, readOnly: false}
            {{- end }}
            {{- range $name, $source := $volumes }}
            - {name: {{ $name }}, mountPath: /srv/{{ $name }}, readOnly: {{ ne $name "kernels" }}}
            {{- end }}
          {{- end }}
      {{- with $volumes }}
      volumes:
        {{- range $name, $source := . }}
        - {{ merge (dict "name" $name) $source | toJson }}
        {{- end }}
      {{- end }}
