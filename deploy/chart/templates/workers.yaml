{{- if .Values.workers.enabled }}
{{- $port := first .Values.pool.targetPorts | int }}
{{- $grace := int .Values.workers.terminationGracePeriodSeconds }}
{{- $isKvloom := eq (first .Values.workers.command | default "" | base) "kvloom" }}
{{- $hasTimeout := contains "--shutdown-timeout" (toJson .Values.workers.args) }}
{{- range $role, $replicas := .Values.workers.replicas }}
{{- if $replicas }}
{{- $me := list $ $role }}
{{- $hasSidecar := and (eq $role "decode") $.Values.sidecar.enabled }}
{{- $isWatching := and $hasSidecar $.Values.sidecar.allowlist }}
{{- $enginePort := $hasSidecar | ternary 8200 $port }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "kvloom.metadata" $me }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "kvloom.labels" $me | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvloom.labels" $me | nindent 8 }}
        {{- include "kvloom.poolLabels" $ | nindent 8 }}
        llm-d.ai/role: {{ $role }}
    spec:
      terminationGracePeriodSeconds: {{ $grace }}
      automountServiceAccountToken: {{ $isWatching }}
      {{- if $isWatching }}
      serviceAccountName: {{ $.Release.Name }}-sidecar
      {{- end }}
      {{- if $hasSidecar }}
      initContainers:
        - name: sidecar
          image: {{ $.Values.image | quote }}
          restartPolicy: Always
          command: [kvloom, sidecar]
          args:
            - --port={{ $port }}
            - --model-server-port={{ $enginePort }}
            - --secure-proxy=false
            {{- if $.Values.coordinator.enabled }}
            - --behind-coordinator
            {{- end }}
            {{- if and $isKvloom (eq $.Values.pool.failureMode "FailClose") (not (hasKey $.Values.sidecar.flags "allow-handover")) }}
            - --allow-handover
            {{- end }}
            - --enable-ssrf-protection={{ $isWatching }}
            - --inference-pool={{ $.Release.Namespace }}/{{ include "kvloom.pool" $ }}
            {{- include "kvloom.flags" $.Values.sidecar.flags | indent 12 }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports: [{name: sidecar, containerPort: {{ $port }}}]
          readinessProbe:
            httpGet: {path: /health, port: {{ $port }}}
          resources: {{- toYaml $.Values.sidecar.resources | nindent 12 }}
          {{- include "kvloom.confined" $ | nindent 10 }}
      {{- end }}
      containers:
        - name: engine
          image: {{ $.Values.workers.image | default $.Values.image | quote }}
          command: {{ toJson $.Values.workers.command }}
          args:
            - {{ $.Values.workers.model | quote }}
            - --host=0.0.0.0
            - --port={{ $enginePort }}
            {{- if and $isKvloom (not $hasTimeout) }}
            - --shutdown-timeout={{ max 0 (sub $grace 5) }}
            {{- end }}
            {{- range $.Values.workers.args }}
            - {{ . | quote }}
            {{- end }}
          env: {{ toJson $.Values.workers.env }}
          ports: [{name: engine, containerPort: {{ $enginePort }}}]
          readinessProbe:
            httpGet: {path: /health, port: {{ $enginePort }}}
            periodSeconds: 2
          resources: {{- toYaml $.Values.workers.resources | nindent 12 }}
{{- end }}
{{- end }}
{{- end }}
