{{/*
One role's Deployment. It takes a dict:
  root, role
  values     the role's part of the values
  args       the chart's own flags, which the user's may not repeat, since ports and grace periods depend on them
  userArgs, env
  port       where the probes go
  liveness   the path that answers while the process works
  graceSeconds, lingerSeconds   how long the process may take to stop, and how long before that it goes on serving
*/}}
{{- define "baton.deployment" }}
{{- $name := include "baton.name" .root }}
{{- $labels := include "baton.roleLabels" (list .root .role) }}
{{- range $own := .args }}
{{- range $.userArgs }}
{{- if eq (first (splitList "=" .)) (first (splitList "=" $own)) }}
{{- fail (printf "The chart sets %s itself, so %s's args cannot have %s; see values.yaml." $own $.role .) }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ .role }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .values.maxReplicas }}
  replicas: {{ .values.replicas }}
  {{- end }}
  {{- with .values.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- with .values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      # A Service named baton would set BATON_PORT, which Baton would take for a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .graceSeconds .lingerSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
      {{- range $key, $value := pick .values "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      containers:
        - name: {{ .role }}
          image: {{ .values.image | default .root.Values.image | quote }}
          args: {{- concat (list .role) .args .userArgs | toYaml | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ .root.Values.clusterToken.existingSecret | default $name | quote }}
                  key: cluster-token
            {{- with .env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .port }}}
          startupProbe:
            httpGet: {path: {{ .liveness }}, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: {{ .liveness }}, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- with .lingerSeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote . }}]}
          {{- end }}
          resources: {{ toJson .values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/baton}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- range .values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "home") .root.Values.home | toJson }}
        - {name: tmp, emptyDir: {}}
        # The runtime's default of 64 MiB of shared memory is too little for NCCL.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- range .values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}

{{/* Takes a list: the root, a role, its port, and the Service's type. */}}
{{- define "baton.service" }}
{{- $labels := include "baton.roleLabels" (slice . 0 2) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" (first .) }}-{{ index . 1 }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ index . 3 }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ index . 2 }}, targetPort: http}
{{- end }}
