{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-dashboards
  labels: {{ merge (include "baton.labels" . | fromYaml) .Values.dashboards.labels | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  baton-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
