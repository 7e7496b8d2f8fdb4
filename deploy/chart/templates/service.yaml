apiVersion: v1
kind: Service
metadata:
  {{- include "isolate.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "isolate.selector" . | nindent 4 }}
  ports:
    # The same number as the pods', since that is the one which sandboxes are refused.
    - name: api
      port: 8700
      targetPort: api
      appProtocol: {{ .Values.behindProxy | ternary "http" "https" }}
