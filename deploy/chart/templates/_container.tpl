{{/* What the server's container shares with the one that prepares for it. */}}
{{- define "isolate.container" -}}
{{- $security := (include "isolate.preset" . | fromJson).container -}}
{{- range $key, $own := pick .Values "seccompProfile" "appArmorProfile" "seLinuxOptions" -}}
  {{- if $own }}{{ $_ := set $security $key $own }}{{ end -}}
{{- end -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if eq .Values.preset "firecracker" }}{{ $_ := set $resources.limits .Values.kvmResource 1 }}{{ end -}}
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  {{- toYaml $security | nindent 2 }}
env:
  - {name: ISOLATE_BACKEND, value: {{ .Values.preset }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: config, mountPath: /run/isolate, readOnly: true}
  - {name: state, mountPath: /var/lib/isolate}
  - {name: scratch, mountPath: /var/cache/isolate, subPath: cache}
  - {name: scratch, mountPath: /tmp, subPath: tmp}
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{- define "isolate.probe" -}}
httpGet: {path: {{ .path }}, port: api, scheme: {{ .values.behindProxy | ternary "HTTP" "HTTPS" }}}
timeoutSeconds: {{ int .values.probes.timeoutSeconds }}
{{- end -}}
