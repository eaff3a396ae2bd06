# Example alerts. Every server reports the same gauges, so they are combined by max; counts are each server's own.
groups:
  - name: splice
    rules:
      - alert: SpliceServerDown
        expr: up{job="splice"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or its token was refused."
      - alert: SpliceAgentsSilent
        expr: max by (job) (splice_hosts{state="silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts offer nothing because their agents are silent. See `splice host list`."
      - alert: SpliceDevicesBroken
        expr: max by (job, kind, state) (splice_devices{state=~"quarantined|missing"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.kind }} devices are {{ $labels.state }}. See `splice device list`."
      - alert: SpliceHeldDevicesFailed
        expr: sum by (job, kind) (max without (instance) (splice_failed_devices{held="true"})) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} {{ $labels.kind }} devices have failed under their guests. See `splice device list`."
      - alert: SpliceIdleDevicesFailed
        # SpliceDevicesBroken covers those that are missing.
        expr: sum by (job, kind) (max without (instance) (splice_failed_devices{held="false",cause!="missing"})) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} idle {{ $labels.kind }} devices have failed. See `splice device list`."
      - alert: SpliceHostsFailed
        expr: max by (job) (splice_failed_hosts) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts take no guests although their agents run. See `splice host list`."
      - alert: SpliceCleaningStuck
        expr: max by (job) (splice_longest_wait_seconds{state="cleaning"}) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "A unit has been in cleaning for {{ $value | humanizeDuration }}. A guest may still hold it."
      - alert: SpliceBindStuck
        expr: max by (job) (splice_longest_wait_seconds{state="preparing"}) > 300
        labels: {severity: critical}
        annotations:
          summary: "A bind has waited {{ $value | humanizeDuration }} for its host. Nova gives up after 5 minutes."
      - alert: SpliceBindsSlow
        expr: histogram_quantile(0.95, sum by (job, le) (rate(splice_bind_seconds_bucket[15m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One bind in twenty takes over a minute."
      - alert: SpliceBindsFailing
        expr: sum by (job) (increase(splice_bind_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Hosts have failed to prepare devices in the last 15 minutes."
      - alert: SpliceClassNearlyFull
        expr: |
          max by (job, resource_class) (splice_units{state="free"})
            < 0.1 * sum by (job, resource_class) (max without (instance) (splice_units))
          and max by (job, resource_class) (splice_units{state="held"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Only {{ $value }} {{ $labels.resource_class }} are free, which is under a tenth."
      - alert: SplicePolicyFileInvalid
        expr: splice_policy_file_invalid > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused an edit of its policy file. Its log has the cause."
      - alert: SpliceRequestsFailing
        expr: |
          sum by (job, instance) (rate(splice_http_responses_total{status=~"5.."}[5m]))
            > 0.01 * sum by (job, instance) (rate(splice_http_responses_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its requests. Its log has the cause."
      - alert: SpliceRequestsSlow
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(splice_http_request_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over a second for 1% of its requests."
