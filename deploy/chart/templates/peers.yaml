{{- if not .Values.peersSecret }}
{{- $name := print (include "isolate.name" .) "-peers" }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $made := genSelfSignedCert $name nil nil 3650 }}
{{- $data = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "isolate.labels" . | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
