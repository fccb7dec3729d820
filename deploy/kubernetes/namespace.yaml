apiVersion: v1
kind: Namespace
metadata:
  name: hotbed
  labels:
    # For the runners.
    pod-security.kubernetes.io/enforce: privileged
