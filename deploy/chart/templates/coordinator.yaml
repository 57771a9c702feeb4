{{- if .Values.coordinator.enabled }}
{{- $me := list . "coordinator" }}
{{- if not (or .Values.coordinator.gateway .Values.proxy.enabled) }}
{{- fail "a coordinator needs coordinator.gateway or proxy.enabled" }}
{{- end }}
{{- $gateway := .Values.coordinator.gateway | default (printf "http://%s-epp" .Release.Name) }}
{{- $config := dict "gateway" (dict "address" $gateway) "pipeline" .Values.coordinator.pipeline | toYaml }}
apiVersion: v1
kind: ConfigMap
{{ include "kvloom.metadata" $me }}
data:
  coordinator.yaml: {{ $config | quote }}
---
apiVersion: v1
kind: Service
{{ include "kvloom.metadata" $me }}
spec:
  selector: {{- include "kvloom.labels" $me | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: 8080}, {name: http-metrics, port: 9090}]
---
apiVersion: apps/v1
kind: Deployment
{{ include "kvloom.metadata" $me }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
  selector:
    matchLabels: {{- include "kvloom.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvloom.labels" $me | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "kvloom.placement" (list . .Values.coordinator) | nindent 6 }}
      containers:
        - name: coordinator
          image: {{ .Values.image | quote }}
          command: [kvloom, coordinator]
          args: [--config=/config/coordinator.yaml]
          ports: [{name: http, containerPort: 8080}, {name: metrics, containerPort: 9090}]
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
          volumeMounts: [{name: config, mountPath: /config}]
          resources: {{- toYaml .Values.coordinator.resources | nindent 12 }}
          {{- include "kvloom.confined" . | nindent 10 }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-coordinator}}
{{- end }}
