# A cluster on one Docker host, to try things on: PostgreSQL, SeaweedFS, two pool managers, two edges and three runners.
# docs/containers.md says how to start it.
name: hotbed

x-settings: &settings
  HOTBED_CLUSTER_TOKEN: ${CLUSTER_TOKEN:?see docs/containers.md}
  HOTBED_POOL_MANAGERS: 172.29.7.11:9090,172.29.7.12:9090
  HOTBED_TELEMETRY_METRICS_LISTEN: 0.0.0.0:9180

x-role: &role
  image: ${IMAGE:-hotbed}
  pull_policy: never
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9180/ready"]
    interval: 5s
    start_period: 15m

x-edge: &edge
  <<: *role
  environment: *settings

x-pool-manager: &pool-manager
  <<: *role
  environment:
    <<: *settings
    HOTBED_SECRET_KEY: ${SECRET_KEY:?see docs/containers.md}
    HOTBED_POOL_MANAGER_DATABASE_URL: postgres://hotbed:${PASSWORD:?see docs/containers.md}@postgres/hotbed
    OPERATOR_KEY: ${API_KEY:?see docs/containers.md}
  depends_on: {postgres: {condition: service_healthy}}

x-runner: &runner
  <<: *role
  privileged: true
  # A runner's VMs end with its container. With nowhere to go, they are paused after this time.
  stop_grace_period: 5m
  environment:
    <<: *settings
    HOTBED_SECRET_KEY: ${SECRET_KEY}
    HOTBED_RUNNER_DRAIN_ON_STOP_S: "60"
    HOTBED_GUEST_ASSETS_DIR: /var/cache/hotbed
    HOTBED_REPOSITORY_BACKEND: s3
    HOTBED_REPOSITORY_BUCKET: hotbed
    HOTBED_REPOSITORY_REGION: local
    HOTBED_REPOSITORY_ENDPOINT: http://seaweedfs:8333
    HOTBED_REPOSITORY_PATH_STYLE: "true"
    HOTBED_REPOSITORY_ACCESS_KEY_ID: hotbed
    HOTBED_REPOSITORY_SECRET_ACCESS_KEY: ${PASSWORD}
  depends_on:
    bucket: {condition: service_completed_successfully}
    pool-manager-1: {condition: service_started}
    pool-manager-2: {condition: service_started}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment: {POSTGRES_USER: hotbed, POSTGRES_PASSWORD: "${PASSWORD}"}
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1, --username, hotbed], interval: 2s, retries: 60}
    networks: [cluster]
    volumes: ["postgres:/var/lib/postgresql/data"]
  seaweedfs:
    image: &seaweedfs chrislusf/seaweedfs:latest
    restart: unless-stopped
    command: [server, -dir=/data, -s3, -volume.max=0, -master.volumeSizeLimitMB=1024, -master.telemetry=false]
    environment: {AWS_ACCESS_KEY_ID: hotbed, AWS_SECRET_ACCESS_KEY: "${PASSWORD}"}
    healthcheck: {test: [CMD, wget, -q, --spider, "http://127.0.0.1:8333/status"], interval: 2s, retries: 90}
    networks: [cluster]
    volumes: ["seaweedfs:/data"]
  bucket:
    image: *seaweedfs
    entrypoint: [sh, -c, "echo s3.bucket.create -name hotbed | weed shell -master=seaweedfs:9333"]
    networks: [cluster]
    depends_on: {seaweedfs: {condition: service_healthy}}
  pool-manager-1:
    <<: *pool-manager
    command: [pool-manager, --listen, "172.29.7.11:9090"]
    networks: {cluster: {ipv4_address: 172.29.7.11}}
  pool-manager-2:
    <<: *pool-manager
    command: [pool-manager, --listen, "172.29.7.12:9090"]
    networks: {cluster: {ipv4_address: 172.29.7.12}}
  edge-1:
    <<: *edge
    command: [edge, --listen, "0.0.0.0:8080"]
    networks: {cluster: {ipv4_address: 172.29.7.21}}
    ports: ["127.0.0.1:8080:8080"]
  edge-2:
    <<: *edge
    command: [edge, --listen, "0.0.0.0:8080"]
    networks: {cluster: {ipv4_address: 172.29.7.22}}
    ports: ["127.0.0.1:8081:8080"]
  runner-1:
    <<: *runner
    command: [runner, --listen, "172.29.7.31:9091"]
    networks: {cluster: {ipv4_address: 172.29.7.31}}
    volumes: ["runner-1:/var/lib/hotbed", "guest:/var/cache/hotbed"]
  runner-2:
    <<: *runner
    command: [runner, --listen, "172.29.7.32:9091"]
    networks: {cluster: {ipv4_address: 172.29.7.32}}
    volumes: ["runner-2:/var/lib/hotbed", "guest:/var/cache/hotbed"]
  runner-3:
    <<: *runner
    command: [runner, --listen, "172.29.7.33:9091"]
    networks: {cluster: {ipv4_address: 172.29.7.33}}
    volumes: ["runner-3:/var/lib/hotbed", "guest:/var/cache/hotbed"]

networks:
  cluster:
    ipam: {config: [{subnet: 172.29.7.0/24, ip_range: 172.29.7.128/25}]}

volumes: {postgres: {}, seaweedfs: {}, guest: {}, runner-1: {}, runner-2: {}, runner-3: {}}
