# promtool test rules alerts_test.yml
# Each case has a time at which its alert is quiet, and one at which it fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a master goes, and another job is none of ours
    interval: 1m
    input_series:
      - {series: 'up{job="baton",instance="a"}', values: '1 1 0 1 0 0 0'}
      - {series: 'up{job="other",instance="b"}', values: '0x6'}
    alert_rule_test:
      - {alertname: BatonMasterDown, eval_time: 2m}
      - alertname: BatonMasterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton, instance: a}
            exp_annotations: {summary: "The master at a does not answer."}

  - name: the last node goes
    interval: 1m
    input_series:
      - {series: 'baton_nodes{job="baton",instance="a",role="prefill"}', values: '1 0x6'}
      - {series: 'baton_nodes{job="baton",instance="a",role="decode"}', values: '1 1 1 1 0x3'}
    alert_rule_test:
      - {alertname: BatonNoNodes, eval_time: 3m}
      - alertname: BatonNoNodes
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton, instance: a}
            exp_annotations: {summary: "The master at a has no node."}

  - name: decode stays away, and a unified cluster needs neither role
    interval: 1m
    input_series:
      - {series: 'baton_nodes{job="baton",role="prefill"}', values: '1x20'}
      - {series: 'baton_nodes{job="baton",role="decode"}', values: '1 0 0 1 0x16'}
      - {series: 'baton_nodes{job="baton",role="unified"}', values: '0x20'}
      - {series: 'baton_nodes{job="baton-one",role="decode"}', values: '0x20'}
      - {series: 'baton_nodes{job="baton-one",role="unified"}', values: '1x20'}
    alert_rule_test:
      - {alertname: BatonRoleMissing, eval_time: 7m}
      - alertname: BatonRoleMissing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton, role: decode}
            exp_annotations: {summary: "No decode node is left, so long prompts stall streams."}

  - name: errors count, and the clients' own mistakes do not
    interval: 1m
    input_series:
      - {series: 'baton_requests_ended_total{job="baton",outcome="stop"}', values: '0+60x30'}
      - {series: 'baton_requests_ended_total{job="baton",outcome="rejected"}', values: '0+30x30'}
      - {series: 'baton_requests_ended_total{job="baton",outcome="error"}', values: '0x14 10+10x15'}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 14m}
      - alertname: BatonRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton}
            exp_annotations: {summary: "10% of requests fail."}

  - name: one of two masters falls behind
    interval: 1m
    input_series:
      - {series: 'baton_slo_requests_total{job="baton",instance="a",result="met"}', values: '0+75x40'}
      - {series: 'baton_slo_requests_total{job="baton",instance="b",result="missed"}', values: '0+1x14 39+25x25'}
    alert_rule_test:
      - {alertname: BatonLimitsMissed, eval_time: 14m}
      - alertname: BatonLimitsMissed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton}
            exp_annotations: {summary: "Only 75% of requests meet their latency limits."}

  - name: held pages fill a pool that two masters report, and cached ones are no worry
    interval: 1m
    input_series:
      - {series: 'baton_node_pages{job="baton",instance="a",node="d",state="held"}', values: '10x14 98x15'}
      - {series: 'baton_node_pages{job="baton",instance="a",node="d",state="cached"}', values: '88x14 0x15'}
      - {series: 'baton_node_pages{job="baton",instance="a",node="d",state="free"}', values: '2x30'}
      - {series: 'baton_node_pages{job="baton",instance="b",node="d",state="held"}', values: '10x14 98x15'}
      - {series: 'baton_node_pages{job="baton",instance="b",node="d",state="cached"}', values: '88x14 0x15'}
      - {series: 'baton_node_pages{job="baton",instance="b",node="d",state="free"}', values: '2x30'}
    alert_rule_test:
      - {alertname: BatonKvNearlyFull, eval_time: 14m}
      - alertname: BatonKvNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton, node: d}
            exp_annotations: {summary: "d is short of KV pages, so requests wait or are pre-empted."}

  - name: one death with many streams and masters is no flapping, and three are
    interval: 1m
    input_series:
      - {series: 'baton_failovers_total{job="baton",instance="a"}', values: '0x3 50x9 51x5 52x9'}
      - {series: 'baton_failovers_total{job="baton",instance="b"}', values: '0x3 50x25'}
      - {series: 'baton_failovers_total{job="baton",instance="c"}', values: '0x3 50x25'}
    alert_rule_test:
      - {alertname: BatonNodesFlapping, eval_time: 13m}
      - alertname: BatonNodesFlapping
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton}
            exp_annotations: {summary: "Streams keep failing over from lost nodes."}

  - name: one broken transfer, and then many
    interval: 1m
    input_series:
      - {series: 'baton_kv_transfer_failures_total{job="baton"}', values: '0 1x14 2+1x15'}
    alert_rule_test:
      - {alertname: BatonTransfersFailing, eval_time: 14m}
      - alertname: BatonTransfersFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton}
            exp_annotations: {summary: "KV transfers keep breaking, so prompts are computed twice. Check --advertise."}
