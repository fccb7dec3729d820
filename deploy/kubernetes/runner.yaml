apiVersion: apps/v1
kind: DaemonSet
metadata: {name: runner}
spec:
  # One node is drained at a time, into the others.
  updateStrategy: {rollingUpdate: {maxUnavailable: 1}}
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: runner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runner, app.kubernetes.io/part-of: hotbed}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9180"}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/arch: amd64, hotbed/runner: "true"}
      # The drain, and then the time to pause what is left.
      terminationGracePeriodSeconds: 900
      volumes:
        - {name: data, hostPath: {path: /var/lib/hotbed, type: DirectoryOrCreate}}
        # ublk's devices appear after the container has started.
        - {name: devices, hostPath: {path: /dev, type: Directory}}
      containers:
        - name: runner
          image: hotbed
          args: [runner, --listen, "$(POD_IP):9091"]
          envFrom: [configMapRef: {name: settings}, secretRef: {name: repository, optional: true}]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOTBED_POOL_MANAGERS, value: "$(POOL_MANAGER_SERVICE_HOST):9090"}
            - {name: HOTBED_CLUSTER_TOKEN, valueFrom: {secretKeyRef: {name: secrets, key: cluster-token}}}
            - {name: HOTBED_SECRET_KEY, valueFrom: {secretKeyRef: {name: secrets, key: secret-key}}}
            - {name: HOTBED_RUNNER_DRAIN_ON_STOP_S, value: "600"}
          ports:
            - {name: roles, containerPort: 9091}
            - {name: peers, containerPort: 9091, protocol: UDP}
            - {name: metrics, containerPort: 9180}
          volumeMounts: [{name: data, mountPath: /var/lib/hotbed}, {name: devices, mountPath: /dev}]
          resources: {requests: {cpu: "2", memory: 4Gi}}
          securityContext: {privileged: true}
          livenessProbe: {httpGet: {path: /live, port: metrics}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
