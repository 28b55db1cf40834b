{{- range $role := list "prefill" "decode" "unified" }}
{{- $values := get $.Values $role }}
{{- if $values.maxReplicas }}
{{- $name := include "baton.name" $ }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "baton.roleLabels" (list $ $role) | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $role }}}
  minReplicas: {{ max 1 $values.replicas }}
  maxReplicas: {{ $values.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_nodes_wanted
          selector:
            matchLabels: {service: {{ $name }}-master, role: {{ $role }}}
        # One pod for each node that is wanted.
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
