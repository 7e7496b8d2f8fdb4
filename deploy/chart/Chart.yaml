apiVersion: v2
name: isolate
description: Many sandboxes in each pod, behind `isolate serve`
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
