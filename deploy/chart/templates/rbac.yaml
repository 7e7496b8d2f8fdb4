{{- $name := include "isolate.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "isolate.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "isolate.metadata" . | nindent 2 }}
rules:
  # To find the other replicas.
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # To claim sandboxes' names. This covers every Lease in the namespace, so give the release its own.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "isolate.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
