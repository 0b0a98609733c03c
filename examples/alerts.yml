# Alerts on the output of `gpuselect metrics`. Name this file under rule_files in prometheus.yml.
groups:
  - name: gpuselect
    rules:
      - alert: GpuFault
        expr: gpuselect_gpu_fault == 1 unless gpuselect_gpu_drained == 1
        for: 5m
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is unusable; run gpuselect doctor"
      - alert: GpuIdleWhileOthersWait
        expr: gpuselect_claim_idle_seconds > 2 * 3600 and on (instance) gpuselect_waiting_requests > 0
        for: 10m
        annotations:
          summary: "Claim {{ $labels.id }} of {{ $labels.user }} has been idle for {{ $value | humanizeDuration }}"
      - alert: GpuClaimPastItsLimits
        expr: gpuselect_claim_overdue == 1 or gpuselect_claim_over_limit == 1
        for: 30m
        annotations:
          summary: "Claim {{ $labels.id }} of {{ $labels.user }} is past its limits; see gpuselect status"
      - alert: GpuUsedWithoutClaim
        expr: gpuselect_user_unclaimed_memory_bytes > 2 ^ 30
        for: 30m
        annotations:
          summary: "{{ $labels.user }} uses {{ $value | humanize1024 }}B of GPU memory without a claim"
      - alert: GpuLongWait
        expr: gpuselect_longest_wait_seconds > 24 * 3600
        annotations:
          summary: "A request has waited on {{ $labels.instance }} for {{ $value | humanizeDuration }}"
