{{/* A list with each model's values: those of its entry over those beside `models`, and then
     `group`, the name of its pods, `resource`, which only they have, and `fewest` and `most` groups. */}}
{{- define "tailrace.models" -}}
{{- $shared := pick .Values "device" "tensorParallelSize" "pipelineParallelSize" "replicas" "autoscaling" "worker" -}}
{{- $entries := .Values.models -}}
{{- if or .Values.model (not $entries) -}}
{{- $model := required "Set model or models, or start from a file in examples/" .Values.model -}}
{{- $entries = prepend $entries (dict "model" $model) -}}
{{- end -}}
{{- $models := list -}}
{{- range $index, $entry := $entries -}}
{{- $own := mergeOverwrite (deepCopy $shared) (deepCopy $entry) -}}
{{- $group := ternary "stages" (printf "stages-%d" $index) (eq $index 0) -}}
{{- $hasPods := not (get $own "sharesPodsWith") -}}
{{- $_ := set $own "group" (ternary $group "" $hasPods) -}}
{{- $_ = set $own "resource" (ternary (printf "tailrace-%s" $group) "" (and $hasPods (not (empty $.Values.models)))) -}}
{{- $_ = set $own "fewest" (ternary $own.autoscaling.minReplicas $own.replicas $own.autoscaling.enabled) -}}
{{- $_ = set $own "most" (ternary $own.autoscaling.maxReplicas $own.replicas $own.autoscaling.enabled) -}}
{{- if gt (int $own.fewest) (int $own.most) -}}
{{- fail "autoscaling.maxReplicas must be at least autoscaling.minReplicas" -}}
{{- end -}}
{{- if not $hasPods -}}
{{- $host := dict -}}
{{- range $models }}{{ if and .group (eq .model $own.sharesPodsWith) }}{{ $host = . }}{{ end }}{{ end -}}
{{- if not (and (dig "args" "gpu_memory_utilization" 0 $host) (dig "args" "gpu_memory_utilization" 0 $own)) -}}
{{- fail "sharesPodsWith must name an earlier entry of models, and both need gpu_memory_utilization in their own args" -}}
{{- end -}}
{{- $ranks := mul $host.tensorParallelSize $host.pipelineParallelSize $own.tensorParallelSize $own.pipelineParallelSize -}}
{{- if or (gt $ranks 1) (gt (addf $host.args.gpu_memory_utilization $own.args.gpu_memory_utilization) 1.0001) -}}
{{- fail "models that share pods must have one rank each, and shares that add up to at most 1" -}}
{{- end -}}
{{- $_ = set $own "resource" (printf "%s-shared" $host.resource) -}}
{{- end -}}
{{- $models = append $models $own -}}
{{- end -}}
{{- toYaml $models -}}
{{- end }}

{{/* It takes an item of that list. Null keeps an entry from inheriting the first model's key. */}}
{{- define "tailrace.modelArgs" -}}
model: {{ quote .model }}
device: {{ .device }}
tensor_parallel_size: {{ .tensorParallelSize }}
pipeline_parallel_size: {{ .pipelineParallelSize }}
num_replicas: {{ max .fewest 1 }}
min_replicas: {{ ternary .fewest "null" .autoscaling.enabled }}
max_replicas: {{ ternary .most "null" .autoscaling.enabled }}
node_resource: {{ .resource | default "null" }}
{{- end }}

{{/* Empty for false. */}}
{{- define "tailrace.isAutoscaled" -}}
{{- range include "tailrace.models" . | fromYamlArray }}{{ if .autoscaling.enabled }}yes{{ end }}{{ end -}}
{{- end }}

{{/* As the server's own default, which would count the cores of the head's node, not of its pod. */}}
{{- define "tailrace.routers" -}}
{{- $gpus := 0 -}}
{{- range include "tailrace.models" . | fromYamlArray -}}
{{- if and .group (eq .device "cuda") }}{{ $gpus = add $gpus (mul .most .tensorParallelSize .pipelineParallelSize) }}{{ end -}}
{{- end -}}
{{ max 1 (min (div (add $gpus 1) 2) (div .Values.head.cpus 2) 128) }}
{{- end }}
