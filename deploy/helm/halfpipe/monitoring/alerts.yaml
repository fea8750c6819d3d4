# Prometheus alert rules for Halfpipe. HalfpipeDown needs "halfpipe" in the scrape job's name. The
# chart narrows every `job` matcher to its own release.
groups:
  - name: halfpipe
    rules:
      - alert: HalfpipeDown
        expr: up{job=~".*halfpipe.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes. Its log says why it stopped or did not start."

      - alert: HalfpipeDeviceLost
        expr: halfpipe_device_up{job!=""} == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $labels.device }}, and will not use it until it restarts."

      # Statuses that a caller's own mistake causes are left out.
      - alert: HalfpipeRunsFailing
        expr: |
          sum without (device, status) (rate(halfpipe_runs_total{job!="", status=~"INTERNAL|UNKNOWN|UNAVAILABLE|DATA_LOSS"}[5m]))
            / sum without (device, status) (rate(halfpipe_runs_total{job!=""}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of runs. Check its log, devices and disk."

      - alert: HalfpipeOverloaded
        expr: |
          sum without (device, status) (rate(halfpipe_runs_total{job!="", status=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
            / sum without (device, status) (rate(halfpipe_runs_total{job!=""}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks the memory, disk or time for {{ $value | humanizePercentage }} of runs."

      - alert: HalfpipeQueueSlow
        expr: histogram_quantile(0.9, rate(halfpipe_queue_wait_seconds_bucket{job!=""}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of runs on {{ $labels.instance }} wait over a second for {{ $labels.device }}."

      - alert: HalfpipeMemoryNearlyFull
        expr: halfpipe_memory_used_bytes{job!="", device="cpu"} / halfpipe_memory_limit_bytes{job!=""} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of --memory_limit. See halfpipe ls."

      - alert: HalfpipeGpuFallingBack
        expr: rate(halfpipe_fallbacks_total{job!=""}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs on {{ $labels.instance }} keep failing on {{ $labels.device }} and falling back to the CPU."

      - alert: HalfpipeDiskSlow
        expr: histogram_quantile(0.9, rate(halfpipe_data_sync_seconds_bucket{job!=""}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of syncs of the data directory on {{ $labels.instance }} take over a second."

      - alert: HalfpipeProgramFileBroken
        expr: halfpipe_broken_program_files{job!=""} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load a file of --programs, and may not start again. Its log names the file."

      - alert: HalfpipeProgramNotReady
        expr: halfpipe_program_ready{job!=""} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The program {{ $labels.program }} on {{ $labels.instance }} lacks tensors, or does not match them."
