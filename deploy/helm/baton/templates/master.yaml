{{- /*
A node must reach every master, and before that master is ready. So each announces its pod to the config server, and
only clients use the Service. A master lingers because the Service drops it a moment after it is told to stop.
*/}}
{{- $values := .Values.master }}
{{- $args := list
  .Values.model
  (printf "--host=%s" (include "baton.everyInterface" .))
  "--port=8000"
  (printf "--config-server=%s" (include "baton.configServer" .))
  (printf "--announce-url=http://%s:8000" (include "baton.podHost" .))
  (printf "--shutdown-timeout=%d" (int $values.shutdownTimeoutSeconds))
}}
{{- $env := concat .Values.env ($values.env | default list) }}
{{- if or .Values.apiKey.value .Values.apiKey.existingSecret }}
{{- $key := dict "name" (.Values.apiKey.existingSecret | default (include "baton.name" .)) "key" "api-key" }}
{{- $env = append $env (dict "name" "BATON_API_KEY" "valueFrom" (dict "secretKeyRef" $key)) }}
{{- end }}
{{- include "baton.deployment" (dict
  "root" . "role" "master" "values" $values "args" $args "userArgs" (concat .Values.args $values.args) "env" $env
  "port" 8000 "liveness" "/liveness" "graceSeconds" $values.shutdownTimeoutSeconds "lingerSeconds" 5
) }}
{{- include "baton.service" (list . "master" 8000 $values.serviceType) }}
