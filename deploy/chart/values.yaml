# Required: the image that you built from deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# landlock, process, gvisor or firecracker: the default backend, and the pod's settings from presets.yaml.
preset: gvisor
# For `firecracker`: the resource by which your device plugin grants /dev/kvm.
kvmResource: devices.kubevirt.io/kvm
# Profiles of your own, in place of the preset's, such as {type: Localhost, localhostProfile: NAME}.
seccompProfile: {}
appArmorProfile: {}
seLinuxOptions: {}

# Required: one of these two. The first names a Secret of type kubernetes.io/tls.
tlsSecret: ""
# A mesh or proxy encrypts the traffic, so the pods speak plain HTTP.
behindProxy: false

# The token named `default`. Unless `secret` names a Secret of yours, the chart makes one and keeps it over
# upgrades. Name one if you apply the output of `helm template`, which cannot see the old token.
token:
  secret: ""
  key: token
# More tokens, each in a Secret of yours:
#   chat: {secret: chat-token, key: token, policies: [data], sandboxes: 100}
tokens: {}

# These four are as in the server's file. Ceilings are for each pod.
policies:
  default:
    limits: {memory: 512MiB}
# `memory` is 7/8 of the pod's by default. More overcommits it, and a pod that runs out loses all that it runs.
ceilings: {}
requests: {}
# Names besides the Service's. Without any, the server answers to every name.
hosts: []

replicas: 1
# A Secret of type kubernetes.io/tls, with the one self-signed certificate by which the replicas know each other.
# The chart makes one just as it does the token.
peersSecret: ""
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Percentages of the pod's requests. 0 leaves one out.
  cpu: 70
  memory: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

resources:
  requests: {cpu: 1}
  limits: {cpu: 4, memory: 8Gi}
# The time in which a pod must pause all its sandboxes.
terminationGracePeriodSeconds: 300
probes:
  timeoutSeconds: 5
  # A pod has this long to start, which includes pulling its policies' images.
  startupSeconds: 600

# Paused sandboxes. Without a volume they go with the pod.
persistence:
  enabled: true
  size: 20Gi
  storageClass: ""
# The most for images and running sandboxes' files, on the node's disk. Past it the pod is evicted.
scratchSize: 50Gi

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true
  # Who may connect, as a rule's `from`.
  clients:
    - podSelector:
        matchLabels: {isolate-client: "true"}
  # Let the server reach public addresses, for images, packages and policies' `network`.
  internet: false
  # Where the Kubernetes API is, on port 443 or 6443: `kubectl get endpoints kubernetes` tells. Narrow it.
  apiServer: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, "fc00::/7"]
  # More rules. DNS is always allowed.
  egress: []

# For policies' `secrets`, `mounts` and `gpus`, in a container's or pod's own form.
env: []
volumes: []
volumeMounts: []

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
runtimeClassName: ""
