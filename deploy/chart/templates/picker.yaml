{{- $me := list . "epp" }}
{{- $elects := not (empty (include "kvloom.elects" .)) }}
{{- $shared := .Values.sharedState }}
{{- $storeCa := and $shared.enabled $shared.caSecret }}
{{- $config := .Values.picker.config }}
{{- $byStage := and .Values.coordinator.enabled (not $config) }}
{{- if $byStage }}
{{- $config = .Files.Get "files/stages.yaml" | fromYaml }}
{{- end }}
{{- $config = $config | default (dict "plugins" (list (dict "type" "kvloom-profile-handler"))) }}
{{- $config = merge (deepCopy $config) (dict "apiVersion" "llm-d.ai/v1" "kind" "EndpointPickerConfig") | toYaml }}
{{- $envoy := .Files.Get "files/envoy.yaml" }}
apiVersion: v1
kind: ConfigMap
{{ include "kvloom.metadata" $me }}
data:
  picker.yaml: {{ $config | quote }}
  {{- if .Values.proxy.enabled }}
  envoy.yaml: {{ $envoy | quote }}
  {{- end }}
---
apiVersion: v1
kind: Service
{{ include "kvloom.metadata" $me }}
spec:
  selector: {{- include "kvloom.labels" $me | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: 9002, appProtocol: http2}
    - {name: http-metrics, port: 9090}
    {{- if .Values.proxy.enabled }}
    - {name: http, port: 80, targetPort: 8081}
    {{- end }}
{{- if and $shared.enabled (gt (int .Values.picker.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvloom.metadata" $me }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvloom.labels" $me | nindent 6 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "kvloom.metadata" $me }}
spec:
  replicas: {{ .Values.picker.replicas }}
  {{- if $elects }}
  # Only the leader is ever ready, so a rolling update would wait for ever.
  strategy: {type: Recreate}
  {{- else if $shared.enabled }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- end }}
  selector:
    matchLabels: {{- include "kvloom.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvloom.labels" $me | nindent 8 }}
      annotations:
        checksum/config: {{ print $config $envoy | sha256sum | quote }}
        {{- if $shared.enabled }}
        checksum/password: {{ $shared.valkey.password | toString | sha256sum | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}-epp
      terminationGracePeriodSeconds: 60
      {{- include "kvloom.placement" (list . .Values.picker) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvloom.labels" $me | nindent 14 }}
      {{- if .Values.proxy.enabled }}
      # It is stopped only after the picker has drained.
      initContainers:
        - name: proxy
          image: {{ .Values.proxy.image | quote }}
          restartPolicy: Always
          args: [--config-path, /config/envoy.yaml, --disable-hot-restart]
          ports: [{name: http, containerPort: 8081}]
          readinessProbe:
            tcpSocket: {port: 8081}
          volumeMounts: [{name: config, mountPath: /config}]
          resources: {{- toYaml .Values.proxy.resources | nindent 12 }}
          {{- include "kvloom.confined" . | nindent 10 }}
      {{- end }}
      containers:
        - name: epp
          image: {{ .Values.image | quote }}
          command: [kvloom, epp]
          args:
            - --pool-name={{ include "kvloom.pool" . }}
            - --pool-namespace={{ .Release.Namespace }}
            - --config-file=/config/picker.yaml
            - --ha-enable-leader-election={{ $elects }}
            - --metrics-endpoint-auth={{ .Values.picker.metricsAuth }}
            - --allow-experimental-plugins={{ $byStage }}
            {{- with .Values.autoscaling }}
            {{- if .enabled }}
            - --attainment={{ .attainment }}
            - --ttft-target={{ .ttftTarget }}
            - --tpot-target={{ .tpotTarget }}
            - --startup-time={{ .startupSeconds }}
            {{- end }}
            {{- if .deletionCost.enabled }}
            - --pod-deletion-cost-interval={{ .deletionCost.interval }}
            {{- end }}
            {{- end }}
            {{- include "kvloom.flags" .Values.picker.flags | indent 12 }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- if $shared.enabled }}
            - name: KVLOOM_SHARED_STATE
              valueFrom:
                secretKeyRef: {name: {{ $shared.existingSecret | default (printf "%s-store" .Release.Name) | quote }}, key: url}
            {{- end }}
            {{- if $storeCa }}
            - {name: SSL_CERT_FILE, value: /store-ca/ca.crt}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 1
          livenessProbe:
            tcpSocket: {port: 9003}
          volumeMounts:
            - {name: config, mountPath: /config}
            {{- if $storeCa }}
            - {name: store-ca, mountPath: /store-ca}
            {{- end }}
          resources: {{- toYaml .Values.picker.resources | nindent 12 }}
          {{- include "kvloom.confined" . | nindent 10 }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-epp}}
        {{- if $storeCa }}
        - {name: store-ca, secret: {secretName: {{ $shared.caSecret | quote }}}}
        {{- end }}
