# Every pod finds this Service's address in POOL_MANAGER_SERVICE_HOST. No Service here may have a name that begins with
# "hotbed", since its variables would read as unknown settings.
apiVersion: v1
kind: Service
metadata: {name: pool-manager}
spec:
  selector: {app.kubernetes.io/name: pool-manager}
  ports: [{name: roles, port: 9090}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pool-manager}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: pool-manager}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pool-manager, app.kubernetes.io/part-of: hotbed}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9180"}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: pool-manager}}
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: pool-manager
          image: hotbed
          args: [pool-manager, --listen, "$(POD_IP):9090"]
          envFrom: [configMapRef: {name: settings}]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOTBED_POOL_MANAGERS, value: "$(POOL_MANAGER_SERVICE_HOST):9090"}
            - {name: HOTBED_CLUSTER_TOKEN, valueFrom: {secretKeyRef: {name: secrets, key: cluster-token}}}
            - {name: HOTBED_SECRET_KEY, valueFrom: {secretKeyRef: {name: secrets, key: secret-key}}}
            - {name: HOTBED_POOL_MANAGER_DATABASE_URL, valueFrom: {secretKeyRef: {name: secrets, key: database-url}}}
            - {name: OPERATOR_KEY, valueFrom: {secretKeyRef: {name: secrets, key: api-key}}}
          ports: [{name: roles, containerPort: 9090}, {name: metrics, containerPort: 9180}]
          volumeMounts: [{name: data, mountPath: /var/lib/hotbed}]
          resources: {requests: {cpu: 500m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          livenessProbe: {httpGet: {path: /live, port: metrics}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: pool-manager}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pool-manager}
