# For `promtool test rules`. In each case, node "bad" must alert and node "good" must not.
rule_files: [../chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rolewall_enforcing{node="bad"}', values: 0+0x30}
      - {series: 'rolewall_idle{node="bad"}', values: 0+0x30}
      - {series: 'rolewall_enforcing{node="good"}', values: 0+0x30}
      - {series: 'rolewall_idle{node="good"}', values: 1x30}
    alert_rule_test:
      - {alertname: RolewallNotEnforcing, eval_time: 4m}
      - alertname: RolewallNotEnforcing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: bad, severity: critical}
            exp_annotations: {summary: bad does not hold the policy on every uplink. Run rolewall status there.}
  - interval: 1m
    input_series:
      - {series: 'rolewall_enforcing{job="a",instance="1",node="bad"}', values: 1x5 stale}
      - {series: 'up{job="a",instance="1",node="bad"}', values: 1x5 0+0x30}
      - {series: 'up{job="other",instance="2",node="good"}', values: 0+0x30}
    alert_rule_test:
      - alertname: RolewallAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: a, instance: "1", node: bad, severity: warning}
            exp_annotations: {summary: The agent on bad cannot be scraped. Its policy may no longer follow changes.}
  - interval: 1m
    input_series:
      - {series: 'rolewall_rejected{node="bad",source="policy"}', values: 1x30}
      - {series: 'rolewall_rejected{node="good",source="policy"}', values: 1x3 0+0x30}
      - {series: 'rolewall_api_up{node="bad",resource="nodes"}', values: 0+0x30}
      - {series: 'rolewall_api_up{node="good",resource="nodes"}', values: 0+0x8 1x30}
    alert_rule_test:
      - alertname: RolewallPolicyRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: bad, source: policy, severity: warning}
            exp_annotations: {summary: bad keeps its last good policy (policy). Run rolewall status there.}
      - alertname: RolewallPolicyStale
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: bad, resource: nodes, severity: warning}
            exp_annotations: {summary: "bad cannot watch nodes, so its firewall does not follow them."}
  - interval: 1m
    input_series:
      - {series: 'rolewall_member_dropped_packets_total{node="bad",policy="p",rule="etcd"}', values: 0+2x30}
      - {series: 'rolewall_member_dropped_packets_total{node="good",policy="p",rule="etcd"}', values: 0+0x10 9x30}
    alert_rule_test:
      - alertname: RolewallMemberDropped
        eval_time: 13m
        exp_alerts:
          - exp_labels: {node: bad, policy: p, rule: etcd, severity: warning}
            exp_annotations: {summary: "bad keeps dropping another node on a cluster port, under rule etcd."}
  - interval: 1m
    input_series:
      - {series: 'rolewall_dropped_packets_total{node="bad",policy="p",rule="ssh"}', values: 0+60x120 60000+60000x30}
      - {series: 'rolewall_dropped_packets_total{node="good",policy="p",rule="ssh"}', values: 0+60000x150}
      - {series: 'rolewall_dropped_packets_total{node="good",policy="p",rule="web"}', values: 0+0x120 0+600x30}
    alert_rule_test:
      - alertname: RolewallDropSurge
        eval_time: 135m
        exp_alerts:
          - exp_labels: {node: bad, policy: p, rule: ssh, severity: warning}
            exp_annotations: {summary: Drops on bad under rule ssh are over ten times what they were.}
  - interval: 1m
    input_series:
      - {series: 'rolewall_flows{node="bad",table="opened"}', values: 90x30}
      - {series: 'rolewall_flow_capacity{node="bad",table="opened"}', values: 100x30}
      - {series: 'rolewall_flows{node="good",table="opened"}', values: 70x30}
      - {series: 'rolewall_flow_capacity{node="good",table="opened"}', values: 100x30}
      - {series: 'rolewall_flows{node="good",table="conntrack"}', values: 70x30}
      - {series: 'rolewall_flow_capacity{node="good",table="conntrack"}', values: 0+0x30}
    alert_rule_test:
      - alertname: RolewallFlowTableFilling
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: bad, table: opened, severity: warning}
            exp_annotations: {summary: The opened flow table on bad is over 80% full.}
