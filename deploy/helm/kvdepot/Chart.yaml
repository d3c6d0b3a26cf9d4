apiVersion: v2
name: kvdepot
description: A KV-cache offload daemon, as a worker's sidecar or once on each GPU node
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
