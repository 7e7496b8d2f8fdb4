{{/* The server's file. It is JSON, since Helm's TOML turns whole numbers into fractions. */}}
{{- define "isolate.config" -}}
{{- $tokens := dict "default" (dict "from_file" "/run/isolate/tokens/default") -}}
{{- range $name, $token := .Values.tokens -}}
  {{- $_ := set $tokens $name (set (omit $token "secret" "key") "from_file" (print "/run/isolate/tokens/" $name)) -}}
{{- end -}}

{{- $limit := .Values.resources.limits.memory -}}
{{- $mebibytes := mul (regexFind "^[0-9]+" $limit | atoi) (hasSuffix "Gi" $limit | ternary 1024 1) -}}
{{- $ceilings := merge (deepCopy .Values.ceilings) (dict "memory" (printf "%dMiB" (div (mul $mebibytes 7) 8))) -}}

{{- $config := dict "version" 1 "tokens" $tokens "ceilings" $ceilings "policies" .Values.policies "requests" .Values.requests -}}
{{- with .Values.hosts -}}
  {{- $name := include "isolate.name" $ -}}
  {{- $service := printf "%s.%s" $name $.Release.Namespace -}}
  {{- $_ := set $config "hosts" (concat . (list $name $service (print $service ".svc") (print $service ".svc.cluster.local"))) -}}
{{- end -}}
{{- /* JSON may hold these control characters as they are, but the API server's YAML may not. */ -}}
{{- $text := toPrettyJson $config -}}
{{- range untilStep 127 160 1 }}{{ $text = replace (printf "%c" .) (printf "\\u%04x" .) $text }}{{ end -}}
{{- $text -}}
{{- end -}}
