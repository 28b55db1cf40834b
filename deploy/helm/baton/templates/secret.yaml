{{- $name := include "baton.name" . }}
{{- $data := dict }}
{{- if not .Values.clusterToken.existingSecret }}
{{- /* An upgrade keeps the token, or new pods could not join the old. */}}
{{- $kept := dig "data" "cluster-token" "" (lookup "v1" "Secret" .Release.Namespace $name) | b64dec }}
{{- $_ := set $data "cluster-token" (.Values.clusterToken.value | default $kept | default (randAlphaNum 48) | toString | b64enc) }}
{{- end }}
{{- if and .Values.apiKey.value (not .Values.apiKey.existingSecret) }}
{{- $_ := set $data "api-key" (.Values.apiKey.value | toString | b64enc) }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
