{{- if and .Values.sharedState.enabled (not .Values.sharedState.existingSecret) }}
{{- $me := list . "store" }}
{{- $valkey := .Values.sharedState.valkey }}
{{- $name := printf "%s-store" .Release.Name }}
{{- $kept := dig "data" "password" "" (lookup "v1" "Secret" .Release.Namespace $name) | b64dec }}
{{- $password := $valkey.password | default $kept | default (randAlphaNum 32) | toString }}
apiVersion: v1
kind: Secret
{{ include "kvloom.metadata" $me }}
stringData:
  password: {{ $password | quote }}
  url: {{ printf "redis://:%s@%s:6379" ($password | urlquery | replace "+" "%20") $name | quote }}
---
apiVersion: v1
kind: Service
{{ include "kvloom.metadata" $me }}
spec:
  selector: {{- include "kvloom.labels" $me | nindent 4 }}
  ports: [{name: valkey, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
{{ include "kvloom.metadata" $me }}
spec:
  replicas: 1
  # Two at once would part the pickers into two groups.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvloom.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvloom.labels" $me | nindent 8 }}
      annotations:
        checksum/password: {{ $valkey.password | toString | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "kvloom.placement" (list . $valkey) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ $valkey.image | quote }}
          command: [valkey-server]
          # It saves nothing: the pickers fill it again after a restart.
          args:
            - --save
            - ""
            - --maxmemory
            - {{ $valkey.maxMemory | quote }}
            - --maxmemory-policy
            - volatile-lru
            - --requirepass
            - $(PASSWORD)
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: {{ $name }}, key: password}}}
          ports: [{name: valkey, containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 1
          resources: {{- toYaml $valkey.resources | nindent 12 }}
          {{- include "kvloom.confined" . | nindent 10 }}
{{- end }}
