{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "isolate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "isolate.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: peers}]
      from:
        - podSelector:
            matchLabels: {{- include "isolate.selector" . | nindent 14 }}
    {{- /* An empty `from` or `to` would allow everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - ports: [{port: api}]
      from: {{ toJson . }}
    {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: peers}]
      to:
        - podSelector:
            matchLabels: {{- include "isolate.selector" . | nindent 14 }}
    {{- range .Values.networkPolicy.apiServer }}
    - ports: [{port: 443}, {port: 6443}]
      to: [{ipBlock: {cidr: {{ quote . }}}}]
    {{- end }}
    {{- if .Values.networkPolicy.internet }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- end }}
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
