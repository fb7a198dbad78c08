# Each alert has a section of its name in docs/how-to/operations/answer-an-alert.md.
groups:
  - name: tenure
    rules:
      - alert: TenureDown
        expr: up{job="tenure"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          runbook: docs/how-to/operations/answer-an-alert.md#tenuredown

      - alert: TenureNotReady
        expr: tenure_capability_up{required="true"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $labels.name }}, which it requires."
          runbook: docs/how-to/operations/answer-an-alert.md#tenurenotready

      - alert: TenureInvariantBroken
        expr: increase(tenure_invariant_violations_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An invariant was broken on {{ $labels.instance }}."
          runbook: docs/how-to/operations/answer-an-alert.md#tenureinvariantbroken

      - alert: TenureDegraded
        expr: tenure_capability_up{required="false"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is working without {{ $labels.name }}."
          runbook: docs/how-to/operations/answer-an-alert.md#tenuredegraded

      - alert: TenureActorsRestarting
        expr: sum by (instance, actor) (increase(tenure_restarts_total[10m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.actor }} actors keep restarting on {{ $labels.instance }}."
          runbook: docs/how-to/operations/answer-an-alert.md#tenureactorsrestarting

      - alert: TenureTurnsFailing
        expr: >-
          sum by (instance) (rate(tenure_turns_total{outcome="failed"}[10m]))
          / sum by (instance) (rate(tenure_turns_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of turns fail on {{ $labels.instance }}."
          runbook: docs/how-to/operations/answer-an-alert.md#tenureturnsfailing

      - alert: TenureInputsRejected
        expr: rate(tenure_rejections_total{code="RATE_LIMITED"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning inputs away."
          runbook: docs/how-to/operations/answer-an-alert.md#tenureinputsrejected

      - alert: TenureBacklog
        expr: tenure_backlog_sessions > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sessions keep waiting for a slot on {{ $labels.instance }}."
          runbook: docs/how-to/operations/answer-an-alert.md#tenurebacklog

      - alert: TenureCommitsSlow
        expr: histogram_quantile(0.95, rate(tenure_append_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Commits on {{ $labels.instance }} take over ten times their budget."
          runbook: docs/how-to/operations/answer-an-alert.md#tenurecommitsslow

      - alert: TenureDecisionsWaiting
        expr: max by (job) (tenure_pending_decisions) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: "For four hours, some approval or confirmation has been waiting."
          runbook: docs/how-to/operations/answer-an-alert.md#tenuredecisionswaiting
