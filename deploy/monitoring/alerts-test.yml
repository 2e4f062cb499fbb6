# promtool test rules alerts-test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a sound fleet, a finished one, and another program's job raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="beer",instance="a"}', values: 1x60}
      - {series: 'beer_relay_coordinating{job="beer",instance="a"}', values: 1x60}
      - {series: 'beer_plan_revision{job="beer",instance="a"}', values: 1x60}
      - {series: 'beer_run_state{job="beer",state="training"}', values: 1x60}
      - {series: 'beer_run_state{job="beer",state="paused"}', values: 0x60}
      - {series: 'beer_round{job="beer"}', values: 0x5 0+9x54}
      - {series: 'beer_planned_nodes{job="beer"}', values: 8x60}
      - {series: 'beer_members{job="beer"}', values: 8x20 7x5 8x33}
      - {series: 'beer_node_flag{job="beer",node="pi",flag="clipped"}', values: 1 1 stale}
      - {series: 'beer_node_flag{job="beer",node="pi",flag="slow"}', values: 1 1 stale}
      - {series: 'beer_rejected_messages_total{job="beer"}', values: 0x60}
      - {series: 'beer_evaluation{job="beer",metric="accuracy"}', values: 0.89x60}
      - {series: 'beer_best_evaluation{job="beer",metric="accuracy"}', values: 0.9x60}
      - {series: 'beer_run_state{job="beer-done",state="training"}', values: 0x60}
      - {series: 'beer_round{job="beer-done"}', values: 600x60}
      - {series: 'beer_planned_nodes{job="beer-done"}', values: 8x60}
      - {series: 'beer_members{job="beer-done"}', values: 0x60}
      - {series: 'up{job="other",instance="b"}', values: 0x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: the coordinator goes down
    interval: 1m
    input_series:
      - {series: 'up{job="beer",instance="a"}', values: 1 1 0x8}
      - {series: 'up{job="beer",instance="b"}', values: 1x10}
      - {series: 'beer_relay_coordinating{job="beer",instance="a"}', values: 1 1 stale}
      - {series: 'beer_relay_coordinating{job="beer",instance="b"}', values: 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BeerRelayDown"}', value: 1}
          - {labels: '{alertname="BeerNoCoordinator"}', value: 1}

  - name: the relays are cut off from each other, and the run pauses
    interval: 1m
    input_series:
      - {series: 'beer_plan_revision{job="beer",instance="a"}', values: 2x20}
      - {series: 'beer_plan_revision{job="beer",instance="b"}', values: 1x20}
      - {series: 'beer_run_state{job="beer",state="paused"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="BeerRelaysDisagree"}', value: 1}
          - {labels: '{alertname="BeerRunPaused"}', value: 1}

  - name: the round stands still, in a fleet with short rounds and in one with long rounds
    interval: 1m
    input_series:
      - {series: 'beer_run_state{job="beer",state="training"}', values: 1x400}
      - {series: 'beer_round{job="beer"}', values: 7x400}
      - {series: 'beer_run_state{job="beer-long",state="training"}', values: 1x400}
      - {series: 'beer_round{job="beer-long"}', values: 7x400}
      - {series: 'beer_work_seconds{job="beer-long",stat="max"}', values: 1800x400}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="BeerRunStalled"}', value: 1}]
      - expr: *firing
        eval_time: 370m
        exp_samples: [{labels: '{alertname="BeerRunStalled"}', value: 2}]

  - name: nodes are in trouble
    interval: 1m
    input_series:
      - {series: 'beer_run_state{job="beer",state="training"}', values: 1x40}
      - {series: 'beer_planned_nodes{job="beer"}', values: 8x40}
      - {series: 'beer_members{job="beer"}', values: 6x40}
      - {series: 'beer_node_flag{job="beer",node="a",flag="slow"}', values: 1x20 stale 1x18}
      - {series: 'beer_node_flag{job="beer",node="b",flag="set_aside"}', values: 1x40}
      - {series: 'beer_node_flag{job="beer",node="c",flag="diverged"}', values: 1x40}
      - {series: 'beer_node_flag{job="beer",node="d",flag="budget_spent"}', values: 1x40}
      - {series: 'beer_rejected_messages_total{job="beer"}', values: 0x30 1x9}
      - {series: 'beer_final_models{job="beer"}', values: 2x40}
      - {series: 'beer_evaluation{job="beer",metric="accuracy"}', values: 0.86x40}
      - {series: 'beer_best_evaluation{job="beer",metric="accuracy"}', values: 0.9x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="BeerNodesMissing"}', value: 1}
          - {labels: '{alertname="BeerNodeSlow",node="a"}', value: 1}
          - {labels: '{alertname="BeerNodeClipped",node="b"}', value: 1}
          - {labels: '{alertname="BeerNodeDiverged",node="c"}', value: 1}
          - {labels: '{alertname="BeerPrivacyBudgetSpent",node="d"}', value: 1}
          - {labels: '{alertname="BeerMessagesRejected"}', value: 1}
          - {labels: '{alertname="BeerFinalModelsDiffer"}', value: 1}
          - {labels: '{alertname="BeerAccuracyDropped"}', value: 1}
    alert_rule_test:
      - alertname: BeerNodesMissing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: beer, severity: warning}
            exp_annotations: {summary: The run goes on without 2 of its nodes.}
