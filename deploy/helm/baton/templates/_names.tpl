{{/* The release's name, cut short enough for a role to follow it in a DNS label. */}}
{{- define "baton.name" -}}
{{ ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 49 | trimSuffix "-" }}
{{- end }}

{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a list: the root, and a role. */}}
{{- define "baton.roleLabels" -}}
{{ include "baton.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The pod's address, which Kubernetes fills in. Before a port, IPv6 needs brackets and IPv4 must have none. */}}
{{- define "baton.podHost" -}}
{{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}
{{- end }}

{{- define "baton.everyInterface" -}}
{{ ternary "::" "0.0.0.0" .Values.ipv6 }}
{{- end }}

{{- define "baton.configServer" -}}
http://{{ include "baton.name" . }}-config-server:8500
{{- end }}
