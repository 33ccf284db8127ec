{{- /* Tokens travel on sockets, so Ray's object store can leave /dev/shm to NCCL. */}}
{{- $objectStoreBytes := "268435456" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "tailrace.metadata" . | nindent 2 }}
spec:
  serveConfigV2: |
    {{- include "tailrace.serveConfig" . | nindent 4 }}
  rayClusterDeletionDelaySeconds: {{ .Values.drainSeconds }}
  {{- /* KubeRay makes this Service, and points it at the new cluster when an upgrade is ready. */}}
  serveService:
    metadata:
      {{- include "tailrace.metadata" . | nindent 6 }}
      annotations:
        {{- toYaml .Values.service.annotations | nindent 8 }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        {{- /* Only the head has a port of this name, so it is the only endpoint. */}}
        - {name: serve, port: {{ .Values.service.port }}, targetPort: serve}
  rayClusterConfig:
    rayVersion: {{ quote .Values.image.rayVersion }}
    authOptions:
      mode: token
      {{- with .Values.secrets.rayToken.name }}
      secretName: {{ quote . }}
      {{- end }}
    {{- if include "tailrace.isAutoscaled" . }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
    {{- end }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: {{ quote $objectStoreBytes }}
      template:
        {{- include "tailrace.pod" (dict "root" . "role" "head" "model" .Values) | nindent 8 }}
    workerGroupSpecs:
      {{- range include "tailrace.models" . | fromYamlArray }}
      {{- if .group }}
      - groupName: {{ .group }}
        replicas: {{ mul .fewest .pipelineParallelSize }}
        minReplicas: {{ mul .fewest .pipelineParallelSize }}
        maxReplicas: {{ mul .most .pipelineParallelSize }}
        rayStartParams:
          num-cpus: {{ quote .worker.cpus }}
          num-gpus: {{ eq .device "cuda" | ternary .tensorParallelSize 0 | quote }}
          object-store-memory: {{ quote $objectStoreBytes }}
          {{- with .resource }}
          {{- /* KubeRay puts this on a shell's command line, and its autoscaler wants these quotes.
                 The second is for any number of models that share these pods. */}}
          resources: {{ dict . 1 (printf "%s-shared" .) 64 | toJson | quote | squote }}
          {{- end }}
        template:
          {{- include "tailrace.pod" (dict "root" $ "role" "worker" "model" .) | nindent 10 }}
      {{- end }}
      {{- end }}
