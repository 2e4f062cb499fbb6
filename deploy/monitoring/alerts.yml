# A job is a fleet, and its name begins with "beer".
groups:
  - name: beer
    rules:
      - alert: BeerRelayDown
        expr: up{job=~"beer.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The relay at {{ $labels.instance }} does not answer.

      - alert: BeerNoCoordinator
        expr: count by (job) (up{job=~"beer.*"}) unless on (job) beer_relay_coordinating == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay coordinates, so no device can join. Start it, or use `beer promote`.

      - alert: BeerRelaysDisagree
        expr: max by (job) (beer_plan_revision) != min by (job) (beer_plan_revision)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The relays hold different plans. Check that they can reach each other.

      - alert: BeerRunPaused
        expr: max by (job) (beer_run_state{state="paused"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The run is paused. `beer status` says why.

      # Rounds that take over five minutes are given six hours.
      - alert: BeerRunStalled
        expr: >
          (
            max by (job) (changes(beer_round[15m])) == 0
              unless on (job) beer_work_seconds{stat="max"} > 300
            or max by (job) (changes(beer_round[6h])) == 0 and on (job) beer_round offset 6h
          )
          and on (job) beer_round offset 15m
          and on (job) beer_run_state{state="training"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The fleet has stopped taking rounds. `beer status` says who holds it up.

      - alert: BeerNodesMissing
        expr: >
          max by (job) (beer_planned_nodes - beer_members) > 0
          and on (job) beer_run_state{state="training"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The run goes on without {{ $value }} of its nodes.

      - alert: BeerNodeSlow
        expr: max by (job, node) (max_over_time(beer_node_flag{flag="slow"}[5m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} keeps being late, and does only part of its work."

      - alert: BeerNodeClipped
        expr: max by (job, node) (beer_node_flag{flag=~"clipped|set_aside"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The updates of {{ $labels.node }} are far larger than the others'. Check its data.

      - alert: BeerNodeDiverged
        expr: max by (job, node) (beer_node_flag{flag="diverged"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has diverged. `beer status` says what to change."

      - alert: BeerPrivacyBudgetSpent
        expr: max by (job, node) (beer_node_flag{flag="budget_spent"})
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} has spent its privacy budget, and no longer adds to the model."

      - alert: BeerMessagesRejected
        expr: >
          max by (job) (increase(beer_rejected_messages_total[15m])) > 0
          or max by (job) (delta(beer_flagged_nodes{flag="rejecting"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Nodes reject altered or outdated messages. If no relay lost its state, suspect one.

      - alert: BeerFinalModelsDiffer
        expr: max by (job) (beer_final_models) > 1
        labels: {severity: critical}
        annotations:
          summary: Members have finished with different models. `beer status` names the faulty ones.

      - alert: BeerAccuracyDropped
        expr: >
          max by (job, metric) (
            beer_best_evaluation{metric=~"(.*[_-])?acc(uracy)?"} - beer_evaluation
          ) > 0.03
          and on (job, metric) beer_best_evaluation <= 1
          and on (job) beer_run_state{state="training"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Held-out accuracy is over 3 points below its best. `beer pull --best` has that model.
