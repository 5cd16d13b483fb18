# Only a server that is down, errors and measured loss page. Each alert has an entry in docs/operations.md.
# After a change: promtool test rules rules.test.yml
groups:
  - name: specserve-server
    rules:
      - alert: SpecserveDown
        expr: up{job="specserve"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          runbook: docs/operations.md#specservedown

      # Triton goes on answering scrapes over an engine that hangs.
      - alert: SpecserveStalled
        expr: |
          min_over_time(specserve_requests_running[5m]) > 0
          unless sum by (job, instance) (rate(specserve_generation_tokens_total[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has requests running, and writes no tokens"
          runbook: docs/operations.md#specservestalled

      # Bad requests are the client's doing, and neither count as errors nor dilute them.
      - alert: SpecserveErrors
        expr: |
          sum without (outcome) (rate(specserve_requests_finished_total{outcome="error"}[10m]))
            / sum without (outcome) (rate(specserve_requests_finished_total{outcome=~"error|stop|length"}[10m]))
            > 0.05
          and sum without (outcome) (increase(specserve_requests_finished_total{outcome="error"}[10m])) >= 3
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}"
          runbook: docs/operations.md#specserveerrors

      - alert: SpecserveQueueFull
        expr: sum without (outcome) (rate(specserve_requests_finished_total{outcome="unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning requests away"
          runbook: docs/operations.md#specservequeuefull

      - alert: SpecserveConfigRefused
        expr: specserve_config_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ignores an edit to its configuration; its log says why"
          runbook: docs/operations.md#specserveconfigrefused

  # A window keeps its figures when traffic stops, so every alert here asks for a recent pass.
  - name: specserve-speculation
    rules:
      - record: lane:specserve_window_age_seconds:fresh
        expr: specserve_speculation_window_age_seconds < 120

      # The first token's acceptance, since accepted over drafted moves with the draft length.
      - record: lane:specserve_first_token_acceptance:rate30m
        expr: |
          rate(specserve_spec_decode_num_accepted_tokens_per_pos_total{position="0"}[30m])
            / ignoring (position) rate(specserve_spec_decode_num_drafts_total[30m])

      - record: lane:specserve_first_token_acceptance:rate1d
        expr: |
          rate(specserve_spec_decode_num_accepted_tokens_per_pos_total{position="0"}[1d])
            / ignoring (position) rate(specserve_spec_decode_num_drafts_total[1d])

      # The server stops losing drafts by itself, and its probes then keep the gain low at next to no cost.
      # So this asks for drafts that still go on, and for enough to have filled the window anew.
      - alert: SpecserveSpeculationLosing
        expr: |
          specserve_speculation_gain < 0.9
          and specserve_draft_length_limit > 0
          and rate(specserve_spec_decode_num_drafts_total[5m]) > 1
          and lane:specserve_window_age_seconds:fresh
        for: 15m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $labels.method }} runs {{ $labels.sampling }} {{ $labels.workload }} requests
            at {{ $value | printf "%.2f" }} of plain speed
          runbook: docs/operations.md#specservespeculationlosing

      - alert: SpecserveSpeculationSwitchedOff
        expr: min_over_time(specserve_draft_length_limit[5m]) == 0 and lane:specserve_window_age_seconds:fresh
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps being switched off for {{ $labels.sampling }} {{ $labels.workload }} requests"
          runbook: docs/operations.md#specservespeculationswitchedoff

      - alert: SpecserveAcceptanceLow
        expr: |
          specserve_first_token_acceptance < 0.6
          and specserve_speculation_healthy == 0
          and lane:specserve_window_age_seconds:fresh
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.method }}'s first tokens are accepted
            in {{ $labels.sampling }} {{ $labels.workload }} requests
          advice: Harmless while the gain is above 1. Otherwise lower max_temperature, or try a closer drafter.
          runbook: docs/operations.md#specserveacceptancelow

      - alert: SpecserveAcceptanceDropped
        expr: |
          lane:specserve_first_token_acceptance:rate30m / lane:specserve_first_token_acceptance:rate1d < 0.7
          and increase(specserve_spec_decode_num_drafts_total[30m]) >= 500
          and lane:specserve_window_age_seconds:fresh
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.method }}'s acceptance in {{ $labels.sampling }} {{ $labels.workload }} requests
            is well under its trailing day's
          runbook: docs/operations.md#specserveacceptancedropped
