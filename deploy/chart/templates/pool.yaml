{{- if .Values.pool.create }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "kvloom.pool" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvloom.labels" (list . "pool") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvloom.poolLabels" . | nindent 6 }}
  targetPorts:
    {{- range .Values.pool.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ .Release.Name }}-epp
    port: {number: 9002}
    failureMode: {{ .Values.pool.failureMode }}
{{- end }}
