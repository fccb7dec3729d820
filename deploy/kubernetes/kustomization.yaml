# docs/containers.md says which Secret these need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hotbed
resources: [namespace.yaml, pool-manager.yaml, edge.yaml, runner.yaml]

images:
  - {name: hotbed, newName: registry.example.com/hotbed, newTag: 0.1.0}

configMapGenerator:
  - name: settings
    literals:
      - HOTBED_LOG_FORMAT=json
      - HOTBED_TELEMETRY_METRICS_LISTEN=0.0.0.0:9180
      - HOTBED_REPOSITORY_BACKEND=s3
      - HOTBED_REPOSITORY_BUCKET=hotbed
      - HOTBED_REPOSITORY_REGION=eu-west-1
