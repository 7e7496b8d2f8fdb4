{{/* What values.schema.json cannot say, or not as clearly. */}}
{{- define "isolate.checks" -}}
{{- $values := .Values -}}
{{- $preset := include "isolate.preset" . | fromJson -}}

{{- if not $values.image -}}
  {{- fail "image: name the image that you built from deploy/Dockerfile." -}}
{{- end -}}
{{- if eq (not $values.tlsSecret) (not $values.behindProxy) -}}
  {{- fail "Tokens must not cross the network in the clear. Set either tlsSecret, or behindProxy=true if a mesh or proxy encrypts the traffic." -}}
{{- end -}}
{{- if and (hasKey $preset.pod "hostUsers") (semverCompare "<1.33.0-0" .Capabilities.KubeVersion.Version) -}}
  {{- fail (printf "preset: %s needs Kubernetes 1.33, for hostUsers and procMount. Upgrade, or use landlock." $values.preset) -}}
{{- end -}}
{{- if gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas) -}}
  {{- fail "autoscaling: minReplicas is above maxReplicas." -}}
{{- end -}}
{{- if and $values.autoscaling.enabled (not (or $values.autoscaling.cpu $values.autoscaling.memory)) -}}
  {{- fail "autoscaling: set a percentage for cpu or memory." -}}
{{- end -}}
{{- range $label, $_ := include "isolate.labels" . | fromYaml -}}
  {{- if hasKey $values.podLabels $label -}}
    {{- fail (printf "podLabels: the chart sets %s itself. Remove it." $label) -}}
  {{- end -}}
{{- end -}}

{{- $isCutOff := and $values.networkPolicy.enabled (not (or $values.networkPolicy.internet $values.networkPolicy.egress)) -}}
{{- range $name, $policy := $values.policies -}}
  {{- $backend := $policy.backend | default $values.preset -}}
  {{- if not (has $backend $preset.backends) -}}
    {{- fail (printf "policies.%s: %s cannot start under the preset %s. Set preset=%s." $name $backend $values.preset $backend) -}}
  {{- end -}}
  {{- $uses := merge (dict "network" (dig "network" "allow" nil $policy)) (omit $policy "network") -}}
  {{- range list "image" "images" "network" "secrets" "devices" -}}
    {{- if and (get $uses .) (eq $backend "landlock") -}}
      {{- fail (printf "policies.%s: landlock has no `%s`. Remove it, or use a deeper preset." $name .) -}}
    {{- end -}}
  {{- end -}}
  {{- range list "allow_root" "as_built" -}}
    {{- if and (get $uses .) (ne $backend "firecracker") -}}
      {{- fail (printf "policies.%s: `%s` takes subordinate ids, which the pod lacks. Remove it, or use firecracker." $name .) -}}
    {{- end -}}
  {{- end -}}
  {{- $isPulled := false -}}
  {{- range append ($policy.images | default list) $policy.image -}}
    {{- if and . (not (hasPrefix "/" .)) }}{{ $isPulled = true }}{{ end -}}
  {{- end -}}
  {{- if and $isCutOff (or $uses.network $isPulled) -}}
    {{- fail (printf "policies.%s needs the network, which the NetworkPolicy closes. Set networkPolicy.internet=true, or add to networkPolicy.egress." $name) -}}
  {{- end -}}
{{- end -}}

{{- range $name, $token := $values.tokens -}}
  {{- if has $name (list "default" "local") -}}
    {{- fail (printf "tokens.%s: that name is taken. Choose another." $name) -}}
  {{- end -}}
  {{- range $token.policies -}}
    {{- /* The server always has these three. The last two are E2B's default templates. */ -}}
    {{- if not (or (hasKey $values.policies .) (has . (list "default" "base" "code-interpreter-v1"))) -}}
      {{- fail (printf "tokens.%s: there is no policy %q. Add it to policies." $name .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
