# promtool test rules rules.test.yml
# Each case lists all that fires, so it also shows that nothing else does.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: an idle server
    interval: 1m
    input_series:
      - series: up{job="specserve", instance="a"}
        values: 1x60
      - series: specserve_requests_running
        values: 0x60
      - series: specserve_config_reload_successful
        values: 1x60
      - series: specserve_requests_finished_total{outcome="error"}
        values: 0x60
      - series: specserve_requests_finished_total{outcome="unavailable"}
        values: 0x60
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0x60
      - series: specserve_spec_decode_num_accepted_tokens_per_pos_total{method="ngram", position="0"}
        values: 0x60
    promql_expr_test:
      - eval_time: 1h
        expr: &firing count by (alertname, severity) (ALERTS{alertstate="firing"})
        exp_samples: []

  - name: ordinary traffic, in which lookups pay at an acceptance of 0.4, only warns
    interval: 1m
    input_series:
      - series: up{job="specserve", instance="a"}
        values: 1x60
      - series: specserve_requests_running
        values: 2x60
      - series: specserve_generation_tokens_total{method="ngram"}
        values: 0+900x60
      - series: specserve_requests_finished_total{outcome="stop"}
        values: 0+9x60
      - series: specserve_requests_finished_total{outcome="invalid"}
        values: 0+9x60
      - series: specserve_requests_finished_total{outcome="error"}
        values: 0x30 1x29
      - series: specserve_speculation_gain{method="ngram"}
        values: 1.1x60
      - series: specserve_draft_length_limit{method="ngram"}
        values: 64x60
      - series: specserve_first_token_acceptance{method="ngram"}
        values: 0.4x60
      - series: specserve_speculation_healthy{method="ngram"}
        values: 0x60
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 1x60
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+300x60
      - series: specserve_spec_decode_num_accepted_tokens_per_pos_total{method="ngram", position="0"}
        values: 0+120x60
    promql_expr_test:
      - eval_time: 35m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveAcceptanceLow", severity="warning"}', value: 1}

  - name: a lower threshold in the server's settings ends that warning
    interval: 1m
    input_series:
      - series: specserve_first_token_acceptance{method="ngram"}
        values: 0.4x60
      - series: specserve_speculation_healthy{method="ngram"}
        values: 1x60
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 1x60
    promql_expr_test:
      - eval_time: 1h
        expr: *firing
        exp_samples: []

  - name: a restart is let pass, and an outage is not
    interval: 1m
    input_series:
      - series: up{job="specserve", instance="a"}
        values: 1x5 0x2 1x5 0x20
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: []
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveDown", severity="page"}', value: 1}

  - name: an engine hangs
    interval: 1m
    input_series:
      - series: specserve_requests_running
        values: 1x40
      - series: specserve_generation_tokens_total{method="ngram"}
        values: 0+100x10 1000x29
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples: []
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveStalled", severity="page"}', value: 1}

  - name: errors among many bad requests
    interval: 1m
    input_series:
      - series: specserve_requests_finished_total{outcome="error"}
        values: 0+1x20
      - series: specserve_requests_finished_total{outcome="stop"}
        values: 0+9x20
      - series: specserve_requests_finished_total{outcome="invalid"}
        values: 0+500x20
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveErrors", severity="page"}', value: 1}

  - name: one error on a quiet server
    interval: 1m
    input_series:
      - series: specserve_requests_finished_total{outcome="error"}
        values: 0x5 1x20
      - series: specserve_requests_finished_total{outcome="stop"}
        values: 0x26
    promql_expr_test:
      - eval_time: 12m
        expr: *firing
        exp_samples: []

  - name: rare errors on a busy server
    interval: 1m
    input_series:
      - series: specserve_requests_finished_total{outcome="error"}
        values: 0+1x20
      - series: specserve_requests_finished_total{outcome="stop"}
        values: 0+500x20
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples: []

  - name: a burst fills the queue, and later it stays full
    interval: 1m
    input_series:
      - series: specserve_requests_finished_total{outcome="unavailable"}
        values: 0x5 50x20 50+5x20
    promql_expr_test:
      - eval_time: 17m
        expr: *firing
        exp_samples: []
      - eval_time: 45m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveQueueFull", severity="warning"}', value: 1}

  - name: a refused edit, then mended
    interval: 1m
    input_series:
      - series: specserve_config_reload_successful
        values: 1x5 0x5 1x5
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveConfigRefused", severity="warning"}', value: 1}
      - eval_time: 14m
        expr: *firing
        exp_samples: []

  - name: drafts lose time and go on, beside a method that pays
    interval: 1m
    input_series:
      - series: specserve_speculation_gain{method="eagle", workload="rag", sampling="greedy"}
        values: 0.7x30
      - series: specserve_draft_length_limit{method="eagle", workload="rag", sampling="greedy"}
        values: 64x30
      - series: specserve_speculation_window_age_seconds{method="eagle", workload="rag", sampling="greedy"}
        values: 1x30
      - series: specserve_spec_decode_num_drafts_total{method="eagle", workload="rag", sampling="greedy"}
        values: 0+300x30
      - series: specserve_speculation_gain{method="ngram"}
        values: 1.5x30
      - series: specserve_draft_length_limit{method="ngram"}
        values: 64x30
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 1x30
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+300x30
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples: []
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveSpeculationLosing", severity="page"}', value: 1}
    alert_rule_test:
      - eval_time: 20m
        alertname: SpecserveSpeculationLosing
        exp_alerts:
          - exp_labels: {severity: page, method: eagle, workload: rag, sampling: greedy}
            exp_annotations:
              summary: eagle runs greedy rag requests at 0.70 of plain speed
              runbook: docs/operations.md#specservespeculationlosing

  - name: the server has stopped them, and only probes
    interval: 1m
    input_series:
      - series: specserve_speculation_gain{method="ngram"}
        values: 0.7x40
      - series: specserve_draft_length_limit{method="ngram"}
        values: 0x40
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 20x40
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+100x40
    promql_expr_test:
      - eval_time: 40m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveSpeculationSwitchedOff", severity="warning"}', value: 1}

  - name: an old loss lingers in the window under a trickle of drafts
    interval: 1m
    input_series:
      - series: specserve_speculation_gain{method="ngram"}
        values: 0.7x40
      - series: specserve_draft_length_limit{method="ngram"}
        values: 1x40
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 20x40
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+10x40
    promql_expr_test:
      - eval_time: 40m
        expr: *firing
        exp_samples: []

  - name: windows that are stale, or were cleared
    interval: 1m
    input_series:
      - series: specserve_speculation_gain{method="ngram"}
        values: 0.5x60
      - series: specserve_draft_length_limit{method="ngram"}
        values: 0x60
      - series: specserve_first_token_acceptance{method="ngram"}
        values: 0.1x60
      - series: specserve_speculation_healthy{method="ngram"}
        values: 0x60
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 0+60x60
      - series: specserve_speculation_gain{method="eagle"}
        values: 0.5x60
      - series: specserve_draft_length_limit{method="eagle"}
        values: 64x60
      - series: specserve_first_token_acceptance{method="eagle"}
        values: 0.1x60
      - series: specserve_speculation_healthy{method="eagle"}
        values: 0x60
      - series: specserve_speculation_window_age_seconds{method="eagle"}
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
      - series: specserve_spec_decode_num_drafts_total{method="eagle"}
        values: 0+300x60
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples: []
      - eval_time: 1h
        expr: *firing
        exp_samples: []

  - name: acceptance falls from 0.9 to 0.5 after a day, and then traffic stops
    interval: 1m
    input_series:
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 1x1500 60+60x9
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+100x1500 150000x9
      - series: specserve_spec_decode_num_accepted_tokens_per_pos_total{method="ngram", position="0"}
        values: 0+90x1440 129650+50x59 132600x9
    promql_expr_test:
      - eval_time: 24h
        expr: *firing
        exp_samples: []
      - eval_time: 25h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SpecserveAcceptanceDropped", severity="warning"}', value: 1}
      - eval_time: 25h5m
        expr: *firing
        exp_samples: []

  - name: as great a fall, in too few drafts to tell
    interval: 1m
    input_series:
      - series: specserve_speculation_window_age_seconds{method="ngram"}
        values: 1x300
      - series: specserve_spec_decode_num_drafts_total{method="ngram"}
        values: 0+10x300
      - series: specserve_spec_decode_num_accepted_tokens_per_pos_total{method="ngram", position="0"}
        values: 0+9x240 2165+5x59
    promql_expr_test:
      - eval_time: 5h
        expr: *firing
        exp_samples: []
