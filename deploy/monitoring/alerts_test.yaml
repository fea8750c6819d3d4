# For `promtool test rules`. Each alert is silent at first, then fires for the instance "bad", and
# never for "good".
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="halfpipe", instance="bad"}', values: 0x30}
      - {series: 'up{job="halfpipe", instance="good"}', values: 1x30}
      - {series: 'up{job="other", instance="other"}', values: 0x30}
    alert_rule_test:
      - {alertname: HalfpipeDown, eval_time: 1m}
      - alertname: HalfpipeDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: halfpipe, instance: bad}
            exp_annotations:
              summary: bad does not answer scrapes. Its log says why it stopped or did not start.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_device_up{job="halfpipe", instance="bad", device="cuda:0"}', values: 1 1 0 0}
      - {series: 'halfpipe_device_up{job="halfpipe", instance="bad", device="cpu"}', values: 1x3}
    alert_rule_test:
      - {alertname: HalfpipeDeviceLost, eval_time: 1m}
      - alertname: HalfpipeDeviceLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: halfpipe, instance: bad, device: "cuda:0"}
            exp_annotations:
              summary: bad has lost cuda:0, and will not use it until it restarts.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="bad", device="cpu", status="OK"}', values: 0+75x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="bad", device="none", status="UNAVAILABLE"}', values: 0+25x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="cpu", status="OK"}', values: 0+75x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="none", status="INVALID_ARGUMENT"}', values: 0+25x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="none", status="UNAVAILABLE"}', values: 0+0.5x30}
    alert_rule_test:
      - {alertname: HalfpipeRunsFailing, eval_time: 4m}
      - alertname: HalfpipeRunsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: halfpipe, instance: bad}
            exp_annotations:
              summary: bad fails 25% of runs. Check its log, devices and disk.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="bad", device="cpu", status="OK"}', values: 0+75x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="bad", device="none", status="RESOURCE_EXHAUSTED"}', values: 0+25x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="cpu", status="OK"}', values: 0+75x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="none", status="NOT_FOUND"}', values: 0+25x30}
      - {series: 'halfpipe_runs_total{job="halfpipe", instance="good", device="none", status="RESOURCE_EXHAUSTED"}', values: 0+0.5x30}
    alert_rule_test:
      - {alertname: HalfpipeOverloaded, eval_time: 9m}
      - alertname: HalfpipeOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad}
            exp_annotations:
              summary: bad lacks the memory, disk or time for 25% of runs.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="bad", le="1", device="cpu"}', values: 0+80x30}
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="bad", le="10", device="cpu"}', values: 0+100x30}
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="bad", le="+Inf", device="cpu"}', values: 0+100x30}
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="good", le="1", device="cpu"}', values: 0+95x30}
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="good", le="10", device="cpu"}', values: 0+100x30}
      - {series: 'halfpipe_queue_wait_seconds_bucket{job="halfpipe", instance="good", le="+Inf", device="cpu"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: HalfpipeQueueSlow, eval_time: 9m}
      - alertname: HalfpipeQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad, device: cpu}
            exp_annotations:
              summary: A tenth of runs on bad wait over a second for cpu.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_memory_used_bytes{job="halfpipe", instance="bad", device="cpu"}', values: 95x30}
      - {series: 'halfpipe_memory_limit_bytes{job="halfpipe", instance="bad", device="cpu"}', values: 100x30}
      - {series: 'halfpipe_memory_used_bytes{job="halfpipe", instance="good", device="cpu"}', values: 85x30}
      - {series: 'halfpipe_memory_limit_bytes{job="halfpipe", instance="good", device="cpu"}', values: 100x30}
      - {series: 'halfpipe_memory_used_bytes{job="halfpipe", instance="good", device="cuda:0"}', values: 99x30}
      - {series: 'halfpipe_memory_limit_bytes{job="halfpipe", instance="good", device="cuda:0"}', values: 100x30}
    alert_rule_test:
      - {alertname: HalfpipeMemoryNearlyFull, eval_time: 14m}
      - alertname: HalfpipeMemoryNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad, device: cpu}
            exp_annotations:
              summary: bad uses 95% of --memory_limit. See halfpipe ls.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_fallbacks_total{job="halfpipe", instance="bad", device="cuda:0"}', values: 0+1x30}
      - {series: 'halfpipe_fallbacks_total{job="halfpipe", instance="good", device="cuda:0"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: HalfpipeGpuFallingBack, eval_time: 14m}
      - alertname: HalfpipeGpuFallingBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad, device: "cuda:0"}
            exp_annotations:
              summary: Runs on bad keep failing on cuda:0 and falling back to the CPU.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="bad", le="1"}', values: 0+80x30}
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="bad", le="10"}', values: 0+100x30}
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="bad", le="+Inf"}', values: 0+100x30}
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="good", le="1"}', values: 0+95x30}
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="good", le="10"}', values: 0+100x30}
      - {series: 'halfpipe_data_sync_seconds_bucket{job="halfpipe", instance="good", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: HalfpipeDiskSlow, eval_time: 9m}
      - alertname: HalfpipeDiskSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad}
            exp_annotations:
              summary: A tenth of syncs of the data directory on bad take over a second.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_broken_program_files{job="halfpipe", instance="bad"}', values: 1x30}
      - {series: 'halfpipe_broken_program_files{job="halfpipe", instance="good"}', values: 1 1 0x30}
    alert_rule_test:
      - {alertname: HalfpipeProgramFileBroken, eval_time: 4m}
      - alertname: HalfpipeProgramFileBroken
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad}
            exp_annotations:
              summary: bad cannot load a file of --programs, and may not start again. Its log names the file.

  - interval: 1m
    input_series:
      - {series: 'halfpipe_program_ready{job="halfpipe", instance="bad", program="search"}', values: 0x30}
      - {series: 'halfpipe_program_ready{job="halfpipe", instance="good", program="search"}', values: 0x5 1x30}
    alert_rule_test:
      - {alertname: HalfpipeProgramNotReady, eval_time: 14m}
      - alertname: HalfpipeProgramNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: halfpipe, instance: bad, program: search}
            exp_annotations:
              summary: The program search on bad lacks tensors, or does not match them.
