{{- $provider := .Values.gateway.provider }}
{{- if eq $provider "istio" }}
{{- $isSecure := ne (dig "secure-serving" true .Values.picker.flags | toString) "false" }}
# The picker has a certificate of its own making, and no Istio proxy.
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "kvloom.metadata" (list . "epp") }}
spec:
  host: {{ .Release.Name }}-epp
  trafficPolicy:
    tls: {{ $isSecure | ternary "{mode: SIMPLE, insecureSkipVerify: true}" "{mode: DISABLE}" }}
{{- else if eq $provider "gke" }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "kvloom.pool" .) }}
# GKE's own check asks for `/`, which an engine does not serve.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "kvloom.metadata" (list . "pool") }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      type: HTTP
      httpHealthCheck: {requestPath: {{ .Values.workers.healthPath | quote }}, port: {{ first .Values.pool.targetPorts | int }}}
---
# GKE's own limit would end a reply after 30 s.
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ include "kvloom.metadata" (list . "pool") }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    timeoutSec: {{ int .Values.gateway.timeoutSeconds }}
{{- else if $provider }}
{{- fail "gateway.provider must be istio, gke or empty" }}
{{- end }}
