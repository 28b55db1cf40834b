{{- if .Values.networkPolicy.enabled }}
# Among themselves the pods may use any port, since NIXL picks its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.labels" . | nindent 14 }}
{{- /* An empty `from` would admit everyone. */}}
{{- with .Values.networkPolicy.clients }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" $ }}-clients
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.roleLabels" (list $ "master") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports:
        - port: http
{{- end }}
{{- end }}
