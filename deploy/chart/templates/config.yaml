apiVersion: v1
kind: ConfigMap
metadata: {{- include "isolate.metadata" . | nindent 2 }}
data:
  server.json: {{ include "isolate.config" . | quote }}
