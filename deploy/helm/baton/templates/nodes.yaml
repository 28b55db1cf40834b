{{- /* SIGTERM drains a node. Its ranks take KV on ports that count up from 8100. */}}
{{- range $role := list "prefill" "decode" "unified" }}
{{- $own := get $.Values $role }}
{{- if or $own.replicas $own.maxReplicas }}
{{- $values := mergeOverwrite (deepCopy $.Values.nodes) $own }}
{{- $args := list
  $.Values.model
  (printf "--config-server=%s" (include "baton.configServer" $))
  (printf "--advertise=%s:8100" (include "baton.podHost" $))
  (printf "--probe-listen=%s:8081" (include "baton.podHost" $))
  (printf "--drain-timeout=%d" (int $values.drainTimeoutSeconds))
}}
{{- include "baton.deployment" (dict
  "root" $ "role" $role "values" $values "args" $args
  "userArgs" (concat $.Values.args $.Values.nodes.args $own.args)
  "env" (concat $.Values.env ($.Values.nodes.env | default list) ($own.env | default list))
  "port" 8081 "liveness" "/liveness" "graceSeconds" $values.drainTimeoutSeconds "lingerSeconds" 0
) }}
{{- end }}
{{- end }}
