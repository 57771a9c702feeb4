{{- if .Values.workers.enabled }}
{{- $port := first .Values.pool.targetPorts | int }}
{{- range $role, $_ := omit .Values.workers.roles "decode" "prefill" "encode" }}
{{- fail (printf "workers.roles has %s, which is none of decode, prefill and encode" $role) }}
{{- end }}
{{- range $role, $replicas := .Values.workers.replicas }}
{{- if $replicas }}
{{- $me := list $ $role }}
{{- $worker := include "kvloom.worker" $me | fromJson }}
{{- $grace := int $worker.terminationGracePeriodSeconds }}
{{- $isKvloom := eq (first $worker.command | default "" | base) "kvloom" }}
{{- $hasTimeout := contains "--shutdown-timeout" (toJson $worker.args) }}
{{- $volumes := $worker.volumes }}
{{- $mounts := $worker.volumeMounts }}
{{- with $worker.sharedMemory }}
{{- $volumes = append $volumes (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" .)) }}
{{- $mounts = append $mounts (dict "name" "shm" "mountPath" "/dev/shm") }}
{{- end }}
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
        {{- range $key, $value := $worker.podLabels }}
        {{ $key }}: {{ $value | quote }}
        {{- end }}
      annotations: {{ toJson $worker.podAnnotations }}
    spec:
      {{- include "kvloom.placement" (list $ $worker) | nindent 6 }}
      securityContext: {{ toJson $worker.podSecurityContext }}
      volumes: {{ toJson $volumes }}
      # vLLM reads every variable that starts with VLLM_, as those of a Service named vllm do.
      enableServiceLinks: false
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
          livenessProbe:
            httpGet: {path: /health, port: {{ $port }}}
          resources: {{- toYaml $.Values.sidecar.resources | nindent 12 }}
          {{- include "kvloom.confined" $ | nindent 10 }}
      {{- end }}
      containers:
        - name: engine
          image: {{ $worker.image | default $.Values.image | quote }}
          command: {{ toJson $worker.command }}
          args:
            - {{ $worker.model | quote }}
            - --host=0.0.0.0
            - --port={{ $enginePort }}
            {{- if and $isKvloom (not $hasTimeout) }}
            - --shutdown-timeout={{ max 0 (sub $grace 5) }}
            {{- end }}
            {{- range $worker.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env: {{ toJson $worker.env }}
          ports: [{name: engine, containerPort: {{ $enginePort }}}]
          startupProbe:
            httpGet: {path: {{ $worker.healthPath | quote }}, port: {{ $enginePort }}}
            periodSeconds: 2
            failureThreshold: {{ max 1 (div $worker.maxStartupSeconds 2) }}
          readinessProbe:
            httpGet: {path: {{ $worker.healthPath | quote }}, port: {{ $enginePort }}}
            periodSeconds: 2
            timeoutSeconds: 5
          # A restart loses the cache and loads the model again, so it waits for a minute of failures.
          livenessProbe:
            httpGet: {path: {{ $worker.healthPath | quote }}, port: {{ $enginePort }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle: {{ toJson $worker.lifecycle }}
          securityContext: {{ toJson $worker.securityContext }}
          volumeMounts: {{ toJson $mounts }}
          resources: {{- toYaml $worker.resources | nindent 12 }}
{{- end }}
{{- end }}
{{- end }}
