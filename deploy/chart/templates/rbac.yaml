{{ include "kvloom.follower" (list . "epp") }}
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- if .Values.autoscaling.deletionCost.enabled }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
  {{- if include "kvloom.elects" . }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [epp-{{ .Release.Namespace }}-{{ include "kvloom.pool" . }}.llm-d.ai]
    verbs: [get, update]
  {{- end }}
{{- if .Values.picker.metricsAuth }}
{{- $name := printf "%s-%s-epp" .Release.Namespace .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-epp, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- if and .Values.workers.enabled .Values.sidecar.enabled .Values.sidecar.allowlist }}
---
{{ include "kvloom.follower" (list . "sidecar") }}
{{- end }}
