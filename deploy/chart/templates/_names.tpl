{{/* Short enough for the suffixes that the chart and a StatefulSet add. */}}
{{- define "isolate.name" -}}
{{- $name := contains "isolate" .Release.Name | ternary .Release.Name (print .Release.Name "-isolate") -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,45}$" $name) -}}
{{- fail (printf "The name %q cannot be a Service's. Give the release a shorter one that starts with a letter and has no dot." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "isolate.selector" -}}
app.kubernetes.io/name: isolate
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "isolate.labels" -}}
{{ include "isolate.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ quote .Release.Service }}
{{- end -}}

{{- define "isolate.metadata" -}}
name: {{ include "isolate.name" . }}
namespace: {{ quote .Release.Namespace }}
labels: {{- include "isolate.labels" . | nindent 2 }}
{{- end -}}

{{- define "isolate.preset" -}}
{{- get (.Files.Get "presets.yaml" | fromYaml) .Values.preset | toJson -}}
{{- end -}}
