# Every master of a cluster reports the same nodes, so their series are combined with max, and requests with sum.
groups:
  - name: baton
    rules:
      - alert: BatonMasterDown
        expr: up{job=~"baton.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The master at {{ $labels.instance }} does not answer."

      - alert: BatonNoNodes
        expr: sum by (job, instance) (baton_nodes) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The master at {{ $labels.instance }} has no node."

      - alert: BatonRoleMissing
        expr: |
          max by (job, role) (baton_nodes{role=~"prefill|decode"}) == 0
            and on (job) max by (job) (baton_nodes{role=~"prefill|decode"}) > 0
            and on (job) max by (job) (baton_nodes{role="unified"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No {{ $labels.role }} node is left, so long prompts stall streams."

      - alert: BatonRequestsFailing
        expr: |
          sum by (job) (rate(baton_requests_ended_total{outcome="error"}[5m]))
            / sum by (job) (rate(baton_requests_ended_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: BatonLimitsMissed
        expr: |
          sum by (job) (rate(baton_slo_requests_total{result="met"}[5m]))
            / sum by (job) (rate(baton_slo_requests_total[5m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests meet their latency limits."

      - alert: BatonKvNearlyFull
        expr: |
          max by (job, node) (baton_node_pages{state="held"})
            / sum by (job, node) (max by (job, node, state) (baton_node_pages)) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is short of KV pages, so requests wait or are pre-empted."

      - alert: BatonNodesFlapping
        expr: count_over_time((sum by (job) (increase(baton_failovers_total[2m])) > 0)[30m:2m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Streams keep failing over from lost nodes."

      - alert: BatonTransfersFailing
        expr: sum by (job) (rate(baton_kv_transfer_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV transfers keep breaking, so prompts are computed twice. Check --advertise."
