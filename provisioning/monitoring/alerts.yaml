groups:
  - name: hibernal
    rules:
      - alert: HibernalDeviceDown
        expr: up{job="hibernal"} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} does not answer'
          description: 'Run `hibernal device status {{ $labels.instance }}`, which also works while Kubernetes is down.'
      - alert: HibernalOperatorNotReady
        expr: hibernal_operator_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.name }} is not Ready on {{ $labels.instance }}'
          description: '`hibernal describe` says why. A suspended operator counts too.'
      - alert: HibernalOperatorCrashLooping
        expr: increase(hibernal_operator_restarts_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.name }} keeps restarting on {{ $labels.instance }}'
          description: '`hibernal logs` has its last lines.'
      - alert: HibernalSwapFailing
        expr: sum by (cluster, instance) (increase(hibernal_swap_failures_total[30m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot swap operators out'
          description: 'They stay in memory. The disk or the swap quota may be full.'
      - alert: HibernalDiskStalled
        expr: hibernal_disk_wait_seconds > 10
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'The disk of {{ $labels.instance }} does not answer'
          description: 'A card that is wearing out begins like this. Take a backup.'
      - alert: HibernalDiskNearlyFull
        expr: hibernal_data_available_bytes / hibernal_data_size_bytes < 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'The data partition of {{ $labels.instance }} is nearly full'
          description: 'Look for container images and volumes.'
      - alert: HibernalMemoryLow
        expr: hibernal_memory_available_bytes < 32 * 1024 * 1024
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has little memory left'
          description: '`hibernal top` shows which operators stay in memory.'
      - alert: HibernalFlashBudgetSpent
        expr: hibernal_flash_budget_left_bytes < 1024 * 1024
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has spent its daily writes'
          description: 'Operators stay in memory until the budget renews.'
      - alert: HibernalUpdateRolledBack
        expr: hibernal_os_rolled_back == 1
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has given up an OS update'
          description: '`hibernal os status` says why.'
