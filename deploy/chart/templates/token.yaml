{{- if not .Values.token.secret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "isolate.name" .) }}
{{- /* E2B's SDKs take only this form. */}}
{{- $new := print "e2b_" (randBytes 32 | sha256sum | trunc 48) | b64enc }}
apiVersion: v1
kind: Secret
metadata: {{- include "isolate.metadata" . | nindent 2 }}
data:
  {{ quote .Values.token.key }}: {{ dig "data" .Values.token.key $new $old | quote }}
{{- end }}
