# For `promtool test rules`: every rule fires for the device `bad`, and none for `good`.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hibernal", instance="good"}', values: 1x120}
      - {series: 'up{job="hibernal", instance="bad"}', values: 0x120}
      - {series: 'hibernal_operator_ready{job="hibernal", instance="good"}', values: 0x5 1x115}
      - {series: 'hibernal_operator_ready{job="hibernal", instance="bad"}', values: 0x120}
      - {series: 'hibernal_operator_restarts_total{job="hibernal", instance="good"}', values: 0x60 1x60}
      - {series: 'hibernal_operator_restarts_total{job="hibernal", instance="bad"}', values: 0+1x120}
      - {series: 'hibernal_swap_failures_total{job="hibernal", instance="good"}', values: 0x10 1x110}
      - {series: 'hibernal_swap_failures_total{job="hibernal", instance="bad"}', values: 0+1x120}
      - {series: 'hibernal_disk_wait_seconds{job="hibernal", instance="good"}', values: 0x120}
      - {series: 'hibernal_disk_wait_seconds{job="hibernal", instance="bad"}', values: 60x120}
      - {series: 'hibernal_data_size_bytes{job="hibernal", instance="good"}', values: 100x120}
      - {series: 'hibernal_data_size_bytes{job="hibernal", instance="bad"}', values: 100x120}
      - {series: 'hibernal_data_available_bytes{job="hibernal", instance="good"}', values: 50x120}
      - {series: 'hibernal_data_available_bytes{job="hibernal", instance="bad"}', values: 5x120}
      - {series: 'hibernal_memory_available_bytes{job="hibernal", instance="good"}', values: 100000000x120}
      - {series: 'hibernal_memory_available_bytes{job="hibernal", instance="bad"}', values: 1000000x120}
      - {series: 'hibernal_flash_budget_left_bytes{job="hibernal", instance="good"}', values: 900000000x120}
      - {series: 'hibernal_flash_budget_left_bytes{job="hibernal", instance="bad"}', values: 0x120}
      - {series: 'hibernal_os_rolled_back{job="hibernal", instance="good"}', values: 0x120}
      - {series: 'hibernal_os_rolled_back{job="hibernal", instance="bad"}', values: 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: [{labels: '{instance="bad"}', value: 9}]
