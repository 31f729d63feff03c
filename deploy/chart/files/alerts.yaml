groups:
  - name: rolewall
    rules:
      - alert: RolewallNotEnforcing
        expr: rolewall_enforcing == 0 unless rolewall_idle == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} does not hold the policy on every uplink. Run rolewall status there."
      - alert: RolewallAgentDown
        expr: up == 0 and on (job, instance) last_over_time(rolewall_enforcing[6h])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} cannot be scraped. Its policy may no longer follow changes."
      - alert: RolewallPolicyRefused
        expr: rolewall_rejected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps its last good policy ({{ $labels.source }}). Run rolewall status there."
      - alert: RolewallPolicyStale
        expr: rolewall_api_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot watch {{ $labels.resource }}, so its firewall does not follow them."
      - alert: RolewallMemberDropped
        expr: sum by (node, policy, rule) (rate(rolewall_member_dropped_packets_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps dropping another node on a cluster port, under rule {{ $labels.rule }}."
      - alert: RolewallDropSurge
        expr: |
          sum by (node, policy, rule) (rate(rolewall_dropped_packets_total[5m])) > 100
          unless
          sum by (node, policy, rule) (rate(rolewall_dropped_packets_total[5m]))
            < 10 * sum by (node, policy, rule) (rate(rolewall_dropped_packets_total[1h] offset 30m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Drops on {{ $labels.node }} under rule {{ $labels.rule }} are over ten times what they were."
      - alert: RolewallFlowTableFilling
        expr: rolewall_flows / (rolewall_flow_capacity > 0) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.table }} flow table on {{ $labels.node }} is over 80% full."
