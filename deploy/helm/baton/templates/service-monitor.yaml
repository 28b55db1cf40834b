{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" . }}
  labels: {{ merge (include "baton.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "baton.roleLabels" (list . "master") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        # The alerts and dashboards expect one job for each cluster, with a name that begins with "baton".
        - action: replace
          targetLabel: job
          replacement: baton-{{ .Release.Namespace }}-{{ .Release.Name }}
{{- end }}
