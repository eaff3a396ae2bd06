# For `promtool test rules`: two servers of one fleet, which is well for 10 minutes and then has every trouble at once.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="splice",instance="a"}', values: 1x80}
      - {series: 'up{job="splice",instance="c"}', values: 1x10 0x70}
      - {series: 'splice_hosts{job="splice",instance="a",state="silent"}', values: 0x10 2x70}
      - {series: 'splice_hosts{job="splice",instance="b",state="silent"}', values: 0x10 2x70}
      - {series: 'splice_devices{job="splice",instance="a",kind="gpu",state="quarantined"}', values: 0x10 1x70}
      - {series: 'splice_devices{job="splice",instance="a",kind="gpu",state="free"}', values: 9x80}
      - {series: 'splice_failed_devices{job="splice",instance="a",kind="gpu",cause="problem",held="true"}', values: 0x10 1x70}
      - {series: 'splice_failed_devices{job="splice",instance="b",kind="gpu",cause="problem",held="true"}', values: 0x10 1x70}
      - {series: 'splice_failed_devices{job="splice",instance="a",kind="gpu",cause="missing",held="true"}', values: 0x10 2x70}
      - {series: 'splice_failed_devices{job="splice",instance="a",kind="nic",cause="problem",held="false"}', values: 0x10 1x70}
      - {series: 'splice_failed_devices{job="splice",instance="a",kind="fpga",cause="missing",held="false"}', values: 0x10 1x70}
      - {series: 'splice_policy_file_invalid{job="splice",instance="a"}', values: 0x10 1x70}
      - {series: 'splice_failed_hosts{job="splice",instance="a"}', values: 0x10 1x70}
      - {series: 'splice_longest_wait_seconds{job="splice",instance="a",state="cleaning"}', values: 60x10 9000x70}
      - {series: 'splice_longest_wait_seconds{job="splice",instance="a",state="preparing"}', values: 1x10 400x70}
      - {series: 'splice_bind_seconds_bucket{job="splice",instance="a",le="60.0"}', values: 0+10x10 100x70}
      - {series: 'splice_bind_seconds_bucket{job="splice",instance="a",le="300.0"}', values: 0+10x80}
      - {series: 'splice_bind_seconds_bucket{job="splice",instance="a",le="+Inf"}', values: 0+10x80}
      - {series: 'splice_bind_failures_total{job="splice",instance="a"}', values: 0x10 1+1x70}
      - {series: 'splice_units{job="splice",instance="a",resource_class="PGPU",state="free"}', values: 50x10 9x70}
      - {series: 'splice_units{job="splice",instance="a",resource_class="PGPU",state="held"}', values: 50x10 91x70}
      - {series: 'splice_units{job="splice",instance="a",resource_class="FPGA",state="free"}', values: 15x80}
      - {series: 'splice_units{job="splice",instance="a",resource_class="FPGA",state="held"}', values: 85x80}
      - {series: 'splice_units{job="splice",instance="b",resource_class="FPGA",state="free"}', values: 15x80}
      - {series: 'splice_units{job="splice",instance="b",resource_class="FPGA",state="held"}', values: 85x80}
      - {series: 'splice_http_responses_total{job="splice",instance="a",status="200"}', values: 0+100x80}
      - {series: 'splice_http_responses_total{job="splice",instance="a",status="503"}', values: 0x10 5+5x70}
      - {series: 'splice_http_request_seconds_bucket{job="splice",instance="a",le="1.0"}', values: 0+100x10 1090+90x70}
      - {series: 'splice_http_request_seconds_bucket{job="splice",instance="a",le="5.0"}', values: 0+100x80}
      - {series: 'splice_http_request_seconds_bucket{job="splice",instance="a",le="+Inf"}', values: 0+100x80}
    alert_rule_test:
      - alertname: SpliceHeldDevicesFailed
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: splice, kind: gpu, severity: critical}
            exp_annotations: {summary: "3 gpu devices have failed under their guests. See `splice device list`."}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="SpliceServerDown"}', value: 1}
          - {labels: '{alertname="SpliceAgentsSilent"}', value: 1}
          - {labels: '{alertname="SpliceDevicesBroken"}', value: 1}
          - {labels: '{alertname="SpliceHeldDevicesFailed"}', value: 1}
          - {labels: '{alertname="SpliceIdleDevicesFailed"}', value: 1}
          - {labels: '{alertname="SpliceHostsFailed"}', value: 1}
          - {labels: '{alertname="SpliceCleaningStuck"}', value: 1}
          - {labels: '{alertname="SpliceBindStuck"}', value: 1}
          - {labels: '{alertname="SpliceBindsSlow"}', value: 1}
          - {labels: '{alertname="SpliceBindsFailing"}', value: 1}
          - {labels: '{alertname="SpliceClassNearlyFull"}', value: 1}
          - {labels: '{alertname="SplicePolicyFileInvalid"}', value: 1}
          - {labels: '{alertname="SpliceRequestsFailing"}', value: 1}
          - {labels: '{alertname="SpliceRequestsSlow"}', value: 1}
