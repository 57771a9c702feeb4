{{- define "kvloom.pool" -}}
{{ .Values.pool.name | default .Release.Name }}
{{- end }}

{{- define "kvloom.poolLabels" -}}
{{ .Values.pool.matchLabels | default (dict "app" .Release.Name) | toYaml }}
{{- end }}

{{/* Empty unless the pickers elect a leader. */}}
{{- define "kvloom.elects" -}}
{{ if and (gt (int .Values.picker.replicas) 1) (not .Values.sharedState.enabled) }}true{{ end }}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "kvloom.labels" -}}
app.kubernetes.io/name: kvloom
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the same. */}}
{{- define "kvloom.metadata" -}}
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "kvloom.labels" . | nindent 4 }}
{{- end }}

{{- define "kvloom.flags" -}}
{{- range $name, $value := . }}
- {{ printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}

{{/* Where a pod may run, and how it gets its images. Takes the root and a component's values. */}}
{{- define "kvloom.placement" -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
affinity: {{ toJson (last .).affinity }}
{{- end }}

{{/* The values of one role of the workers, as JSON. Takes the root and the role. */}}
{{- define "kvloom.worker" -}}
{{- $common := omit (first .).Values.workers "roles" | deepCopy }}
{{- $own := get (first .).Values.workers.roles (last .) | default dict | deepCopy }}
{{- range $key, $value := $own }}
{{- if or (not (hasKey $common $key)) (has $key (list "enabled" "replicas")) }}
{{- fail (printf "workers.roles.%s.%s is no setting of a role" (last $) $key) }}
{{- else if has $key (list "args" "env" "volumes" "volumeMounts" "tolerations") }}
{{- $_ := set $own $key (concat (get $common $key) $value) }}
{{- end }}
{{- end }}
{{- mergeOverwrite $common $own | toJson }}
{{- end }}

{{- define "kvloom.confined" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A service account that may follow the pool. Takes the root and a component's name, and ends within the rules. */}}
{{- define "kvloom.follower" -}}
{{- $root := first . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "kvloom.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvloom.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $root.Release.Name }}-{{ last . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $root.Release.Name }}-{{ last . }}, namespace: {{ $root.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "kvloom.metadata" . }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ include "kvloom.pool" $root | quote }}]
    verbs: [list, watch]
{{- end }}
