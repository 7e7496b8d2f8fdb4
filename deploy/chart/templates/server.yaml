{{- include "isolate.checks" . -}}
{{- $name := include "isolate.name" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "isolate.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  podManagementPolicy: Parallel
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "isolate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "isolate.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # The server reads its file only at the start.
        checksum/config: {{ include "isolate.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- $chosen := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- range $key, $value := $chosen }}
      {{- if $value }}{{ toYaml (dict $key $value) | nindent 6 }}{{ end }}
      {{- end }}
      {{- with (include "isolate.preset" . | fromJson).pod }}{{ toYaml . | nindent 6 }}{{ end }}
      serviceAccountName: {{ $name }}
      # A Service named isolate would otherwise set variables that start with ISOLATE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Otherwise each start would open the state to the group, and the server would refuse it.
        fsGroupChangePolicy: OnRootMismatch
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "isolate.selector" . | nindent 14 }}
      # Either fails, with the cause and its remedy, on a node where no sandbox can start.
      initContainers:
        - name: prepare
          {{- if eq .Values.preset "firecracker" }}
          args: [setup, firecracker, --kernel=/vmlinuz]
          {{- else }}
          args: [exec, --, "true"]
          {{- end }}
          {{- include "isolate.container" . | nindent 10 }}
      containers:
        - name: server
          args:
            - serve
            - --host=0.0.0.0
            - --port=8700
            - --config=/run/isolate/server.json
            - --state=/var/lib/isolate/state
            - --replicas=/run/isolate/peers
            {{- if .Values.behindProxy }}
            - --behind-proxy
            {{- else }}
            - --tls-cert=/run/isolate/tls.crt
            - --tls-key=/run/isolate/tls.key
            {{- end }}
          {{- include "isolate.container" . | nindent 10 }}
          ports: [{name: api, containerPort: 8700}, {name: peers, containerPort: 8701}]
          startupProbe:
            {{- include "isolate.probe" (dict "path" "/healthz" "values" .Values) | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div (int .Values.probes.startupSeconds) 2 }}
          readinessProbe:
            {{- include "isolate.probe" (dict "path" "/readyz" "values" .Values) | nindent 12 }}
            periodSeconds: 5
          livenessProbe:
            {{- include "isolate.probe" (dict "path" "/healthz" "values" .Values) | nindent 12 }}
            # A restart ends every sandbox's processes, so a busy pod gets two minutes.
            periodSeconds: 10
            failureThreshold: 12
          lifecycle:
            # The Service needs a moment to stop sending clients here.
            preStop: {sleep: {seconds: 5}}
      volumes:
        - name: config
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap: {name: {{ $name }}}
              - secret:
                  name: {{ .Values.token.secret | default $name | quote }}
                  items: [{key: {{ quote .Values.token.key }}, path: tokens/default}]
              - secret:
                  name: {{ .Values.peersSecret | default (print $name "-peers") | quote }}
                  items: [{key: tls.crt, path: peers/tls.crt}, {key: tls.key, path: peers/tls.key}]
              {{- range $owner, $token := .Values.tokens }}
              - secret:
                  name: {{ quote $token.secret }}
                  items: [{key: {{ $token.key | default "token" | quote }}, path: {{ print "tokens/" $owner | quote }}}]
              {{- end }}
              {{- with .Values.tlsSecret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- end }}
        - name: scratch
          emptyDir: {sizeLimit: {{ .Values.scratchSize }}}
        {{- if not .Values.persistence.enabled }}
        - name: state
          emptyDir: {sizeLimit: {{ .Values.persistence.size }}}
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.persistence.size }}}}
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
