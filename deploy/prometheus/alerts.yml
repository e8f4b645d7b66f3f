groups:
  - name: gausscore
    rules:
      - alert: GausscoreDown
        expr: up{job="gausscore"} == 0 or absent(up{job="gausscore"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot reach the gausscore server {{ $labels.instance }}

      - alert: GausscoreDeviceFailed
        expr: gausscore_alive == 0
        labels: { severity: critical }
        annotations:
          summary: The compute thread or the device of {{ $labels.instance }} has failed; restart the server

      - alert: GausscoreRestarting
        # A server that fails and is restarted within a minute or two sets off neither of the alerts above.
        expr: changes(process_start_time_seconds[30m]) > 1 and on (instance, job) gausscore_alive
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes; read its log"

      - alert: GausscoreNotReady
        expr: gausscore_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has taken no calls for 15 minutes; read its log"

      - alert: GausscoreInternalErrors
        # The second half finds errors that came before the first scrape of a new process, where no rate shows them.
        expr: |
          sum by (instance) (rate(gausscore_calls_total{status="INTERNAL"}[5m])) > 0
            or (sum by (instance) (gausscore_calls_total{status="INTERNAL"}) > 0
              and on (instance) time() - process_start_time_seconds < 300)
        labels: { severity: warning }
        annotations:
          summary: Calls fail within {{ $labels.instance }}; its log has a traceback for each

      - alert: GausscoreOverloaded
        expr: |
          sum by (instance) (rate(gausscore_calls_total{status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (instance) (rate(gausscore_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.instance }} are refused; add replicas, memory or disk"

      - alert: GausscoreSlowQueue
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(gausscore_queue_duration_seconds_bucket{method=~"Score|ScoreCandidates|TopK"}[5m])
          )) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One query in a hundred waits {{ $value | humanizeDuration }} for the device of {{ $labels.instance }}; add replicas

      - alert: GausscoreRecallLow
        # The gauges keep their last values when the queries stop, so the server must still be checking some.
        expr: |
          gausscore_recall < gausscore_recall_target - 0.01
            and on (instance, job) rate(gausscore_recall_queries_total{search="checked"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Searches of {{ $labels.model }} on {{ $labels.instance }} find only {{ $value | humanizePercentage }} of the best answers

      - alert: GausscoreMemoryLow
        expr: |
          sum without (state) (gausscore_device_memory_bytes{state="free"})
            / sum without (state) (gausscore_device_memory_bytes) < 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is nearly full, so new model versions may be refused"

      - alert: GausscoreModelFileRefused
        expr: gausscore_model_file_problems > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot load a file in its models folder; `gausscore models` says why"

      - alert: GausscoreFoldsFailing
        expr: increase(gausscore_journal_folds_total{outcome="failed"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot fold a journal into its model's file; check the folder's free space"

      # While updates arrive, replicas are scraped at different versions, so one must also be standing still.
      - alert: GausscoreReplicasDisagree
        expr: >
          count by (job, model) (count by (job, model, version) (gausscore_model_info)) > 1
          and on (job, model) (gausscore_model_info and gausscore_model_info offset 2m)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Replicas serve different versions of {{ $labels.model }}
