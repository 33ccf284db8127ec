{{/* The template of a Ray pod. It takes a dict: `root`, `role`, which is head or worker, and a worker's
     `model`, as `tailrace.models` lists it. */}}
{{- define "tailrace.pod" -}}
{{- $values := .root.Values -}}
{{- $own := get .model .role -}}
{{- $model := .model -}}
{{- $isHead := eq .role "head" -}}
{{- /* Serve gives a replica drainSeconds and 5 more to stop, and begins only when that is all the
       time that its node has left. So with a larger margin here, the drain would begin late. */ -}}
{{- $nodeDrainSeconds := add $values.drainSeconds 5 -}}
metadata:
  labels:
    {{- include "tailrace.selectorLabels" .root | nindent 4 }}
  annotations:
    checksum/settings: {{ include "tailrace.settingsForNewCluster" .root | sha256sum | quote }}
    {{- with $own.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add $nodeDrainSeconds 25 }}
  {{- /* Only Ray's autoscaler, beside the head, talks to Kubernetes. */}}
  automountServiceAccountToken: {{ and $isHead (not (empty (include "tailrace.isAutoscaled" .root))) }}
  enableServiceLinks: false
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with $own.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  nodeSelector:
    {{- toYaml $own.nodeSelector | nindent 4 }}
  tolerations:
    {{- toYaml $own.tolerations | nindent 4 }}
  {{- $affinity := deepCopy $own.affinity }}
  {{- if and $isHead $values.data.persistent (eq $values.data.accessMode "ReadWriteOnce") }}
  {{- $affinity = merge $affinity (include "tailrace.besideOtherHeads" .root | fromYaml) }}
  {{- end }}
  affinity:
    {{- toYaml $affinity | nindent 4 }}
  containers:
    - name: {{ .role }}
      image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext:
        {{- toYaml $values.securityContext | nindent 8 }}
      resources:
        {{- range list "requests" "limits" }}
        {{ . }}:
          cpu: {{ quote $own.cpus }}
          memory: {{ quote $own.memory }}
          {{- if and (not $isHead) (eq $model.device "cuda") }}
          {{ $own.gpuResource }}: {{ quote $model.tensorParallelSize }}
          {{- end }}
          {{- range $name, $count := $own.extraResources }}
          {{ quote $name }}: {{ quote $count }}
          {{- end }}
        {{- end }}
      {{- if $isHead }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: serve, containerPort: 8000}
      {{- end }}
      env:
        - {name: HF_HOME, value: /models/huggingface}
        {{- /* Not under /models: neither cache is safe for several machines to write at once. */}}
        - {name: NUMBA_CACHE_DIR, value: /cache/numba}
        - {name: TRITON_CACHE_DIR, value: /cache/triton}
        - {name: TAILRACE_CACHE_DIR, value: /cache/tailrace}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ quote $nodeDrainSeconds }}}
        {{- /* Otherwise the router's and the ranks' lines would never reach `kubectl logs`. */}}
        - {name: RAY_LOG_TO_STDERR, value: "1"}
        - {name: RAY_LOGGER_LEVEL, value: warning}
        - {name: RAY_BACKEND_LOG_LEVEL, value: warning}
        {{- include "tailrace.secretVariable" (list "HF_TOKEN" $values.secrets.huggingFaceToken) | indent 8 }}
        {{- if $isHead }}
        {{- include "tailrace.secretVariable" (list "TAILRACE_API_KEY" $values.secrets.apiKey) | indent 8 }}
        {{- end }}
        {{- with $values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- /* These ask Ray, not Tailrace: KubeRay deploys the application only to ready pods, and
             a group that fails is replaced without restarting its pod. */}}
      {{- range $probe, $failures := dict "startupProbe" 60 "readinessProbe" 3 "livenessProbe" 24 }}
      {{ $probe }}:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ $failures }}
      {{- end }}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: models, mountPath: /models}
        - {name: cache, mountPath: /cache}
        {{- if $isHead }}
        - {name: data, mountPath: /data}
        {{- end }}
  volumes:
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ quote $own.sharedMemory }}}
    - name: models
      {{ include "tailrace.volumeSource" $values.modelCache.existingClaim }}
    - name: cache
      emptyDir: {}
    {{- if $isHead }}
    - name: data
      {{ include "tailrace.volumeSource" (and $values.data.persistent (include "tailrace.dataClaim" .root)) }}
    {{- end }}
{{- end }}

{{/* What must start a new cluster when it changes, though KubeRay sees no need. It leaves pod counts
     and tolerations out of its comparison, and updates the Service only when it switches clusters.
     In place, a new model or engine argument would stop all groups at once. */}}
{{- define "tailrace.settingsForNewCluster" -}}
{{ include "tailrace.serveConfig" . }}
{{ list .Values.head.tolerations .Values.worker.tolerations .Values.models | toJson }}
{{ list .Values.service.type .Values.service.port | toJson }}
{{- end }}

{{- define "tailrace.volumeSource" -}}
{{ if . }}persistentVolumeClaim: {claimName: {{ quote . }}}{{ else }}emptyDir: {}{{ end }}
{{- end }}

{{/* It takes a list: the variable's name, and an entry of `secrets`. */}}
{{- define "tailrace.secretVariable" -}}
{{- $secret := last . }}
{{- if $secret.name }}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.name }}, key: {{ quote $secret.key }}}
{{- end }}
{{- end }}

{{/* During an upgrade two heads mount the data claim, which ReadWriteOnce allows on one node only. */}}
{{- define "tailrace.besideOtherHeads" -}}
podAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: kubernetes.io/hostname
      labelSelector:
        matchLabels:
          {{- include "tailrace.selectorLabels" . | nindent 10 }}
          ray.io/node-type: head
{{- end }}
