{{- $scaling := .Values.autoscaling }}
{{- if and $scaling.enabled .Values.workers.enabled }}
{{- $labels := $scaling.metricLabels | default (dict "namespace" .Release.Namespace "service" (printf "%s-epp" .Release.Name)) }}
{{- range $role, $replicas := .Values.workers.replicas }}
{{- if $replicas }}
{{- $me := list $ $role }}
{{- $series := merge (dict "role" $role) $labels }}
{{- $most := get $scaling.maxReplicas $role | int }}
{{- if lt $most (int $replicas) }}
{{- fail (printf "autoscaling.maxReplicas.%s must be at least workers.replicas.%s" $role $role) }}
{{- end }}
---
{{- if eq $scaling.kind "HorizontalPodAutoscaler" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvloom.metadata" $me }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $role }}}
  minReplicas: {{ $replicas }}
  maxReplicas: {{ $most }}
  behavior: {{ toJson $scaling.behavior }}
  metrics:
    - type: External
      external:
        metric:
          name: kvloom_router_workers_needed
          selector:
            matchLabels: {{ toJson $series }}
        # The metric is a number of workers, so each pod accounts for 1 of it.
        target: {type: AverageValue, averageValue: "1"}
{{- else if eq $scaling.kind "ScaledObject" }}
{{- $matchers := list }}
{{- range $name, $value := $series }}
{{- $matchers = append $matchers (printf "%s=%q" $name (toString $value)) }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "kvloom.metadata" $me }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $role }}}
  minReplicaCount: {{ $replicas }}
  maxReplicaCount: {{ $most }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $scaling.behavior }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.prometheus is needed for a ScaledObject" $scaling.prometheus | quote }}
        query: {{ printf "max(kvloom_router_workers_needed{%s})" (join "," $matchers) | quote }}
        threshold: "1"
        # Without a picker's answer, the fleet keeps its size.
        ignoreNullValues: "false"
{{- else }}
{{- fail "autoscaling.kind must be HorizontalPodAutoscaler or ScaledObject" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
