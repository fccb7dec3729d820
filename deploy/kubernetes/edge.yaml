apiVersion: v1
kind: Service
metadata: {name: edge}
spec:
  selector: {app.kubernetes.io/name: edge}
  ports: [{name: clients, port: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: edge}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: edge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: edge, app.kubernetes.io/part-of: hotbed}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9180"}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: edge}}
      containers:
        - name: edge
          image: hotbed
          args: [edge, --listen, "0.0.0.0:8080"]
          envFrom: [configMapRef: {name: settings}]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOTBED_POOL_MANAGERS, value: "$(POOL_MANAGER_SERVICE_HOST):9090"}
            - {name: HOTBED_CLUSTER_TOKEN, valueFrom: {secretKeyRef: {name: secrets, key: cluster-token}}}
          ports: [{name: clients, containerPort: 8080}, {name: metrics, containerPort: 9180}]
          resources: {requests: {cpu: 500m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          # Until no Service sends it new connections.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          livenessProbe: {httpGet: {path: /live, port: metrics}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: edge}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: edge}
