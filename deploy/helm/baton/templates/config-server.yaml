{{- /* There is one replica, since two would each know only some of the masters. Serving goes on without it. */}}
{{- $values := merge (dict "replicas" 1) .Values.configServer }}
{{- $args := list (printf "--host=%s" (include "baton.everyInterface" .)) "--port=8500" }}
{{- include "baton.deployment" (dict
  "root" . "role" "config-server" "values" $values "args" $args "userArgs" list "env" $values.env
  "port" 8500 "liveness" "/health" "graceSeconds" 0 "lingerSeconds" 0
) }}
{{- include "baton.service" (list . "config-server" 8500 "ClusterIP") }}
