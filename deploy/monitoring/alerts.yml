# Alert rules for Prometheus, for one cluster whose jobs have names that begin with "hotbed". See docs/monitoring.md.
groups:
  - name: hotbed
    rules:
      - alert: HotbedRoleNotReady
        expr: hotbed_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} on {{ $labels.instance }} has not begun to serve."
      - alert: HotbedProcessDown
        expr: up{job=~"hotbed.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: HotbedNoPoolManagerLeads
        expr: max(hotbed_pool_manager_leading) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No pool manager holds the lease. PostgreSQL may be out of reach."
      - alert: HotbedNodeSilent
        expr: max(hotbed_nodes{status=~"silent|lost"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A runner has stopped reporting. See hotbed node ls."
      - alert: HotbedSandboxesStalled
        expr: hotbed_stalled_sandboxes > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Guests on {{ $labels.instance }} wait for the repository, for disk space or for their VMM."
      - alert: HotbedSandboxesLost
        expr: sum(increase(hotbed_sandboxes_ended_total{reason="lost"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Sandboxes were lost. hotbed events gives the reasons."
      - alert: HotbedStateUncommitted
        expr: hotbed_uncommitted_age_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has had a pause or a snapshot for ten minutes that the repository lacks."
      - alert: HotbedApiFailing
        expr: |
          sum(rate(hotbed_edge_reply_seconds_count{target="api", status="5xx"}[5m]))
          / sum(rate(hotbed_edge_reply_seconds_count{target="api"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the calls to the API fail."
      - alert: HotbedCreatesSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (
          rate(hotbed_request_seconds_bucket{method="POST", route=~"(/v2)?/sandboxes"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One create in a hundred takes over a second. hotbed_phase_seconds says where."
      - alert: HotbedPoolsMissed
        expr: |
          sum(rate(hotbed_pool_claims_total{result="miss"}[15m])) / sum(rate(hotbed_pool_claims_total[15m])) > 0.5
          and sum(rate(hotbed_pool_claims_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most starts find no warm VM."
      - alert: HotbedMemoryShort
        expr: hotbed_memory_pressure >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses sandboxes for lack of memory."
      - alert: HotbedWebhooksAbandoned
        expr: sum(increase(hotbed_webhook_attempts_total{outcome="abandoned"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "Events for a webhook were given up. See hotbed webhook ls."
