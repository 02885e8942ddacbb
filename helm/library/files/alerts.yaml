groups:
  - name: imgmeta
    rules:
      - alert: ImgmetaLowHitRate
        # Revalidations are left out: `imagePullPolicy: Always` and watches ask for them.
        expr: |
          sum by (namespace, job) (rate(imgmeta_lookups_total{result="miss"}[30m]))
            / sum by (namespace, job) (rate(imgmeta_lookups_total{result=~"hit|miss"}[30m])) > 0.5
          and sum by (namespace, job) (rate(imgmeta_lookups_total{result="miss"}[30m])) > 0.1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Most look-ups wait for a registry.
          description: "{{ $value | humanizePercentage }} of look-ups in {{ $labels.job }} miss the cache. Check that warming is on and that the cache is large enough."

      - alert: ImgmetaStaleAnswers
        expr: sum by (namespace, job) (rate(imgmeta_lookups_total{result="stale"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A registry is unavailable, and callers get its last answers.
          description: "Look-ups in {{ $labels.job }} will fail once those answers are older than --max-stale."

      - alert: ImgmetaRegistryQuotaLow
        expr: min by (namespace, job, host) (imgmeta_registry_quota_remaining) < 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A credential has nearly used up its pull quota.
          description: "{{ $labels.host }} allows {{ $value }} more pulls, and nodes may share that quota. Add a mirror or a credential."

      - alert: ImgmetaBindingsFailing
        expr: max by (namespace, job) (imgmeta_bindings{state="failing"}) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Some workloads' credentials cannot read their images.
          description: "{{ $value }} containers are affected in {{ $labels.job }}. `imgmeta bindings` lists them with the cause."

      - alert: ImgmetaWatchLag
        # A kind that was never listed has no last success, but is reported as down.
        expr: |
          max by (namespace, job, kind) (time() - imgmeta_watch_last_success_timestamp_seconds) > 300
          or min by (namespace, job, kind) (max_over_time(imgmeta_watch_up[5m])) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The daemon's view of the cluster is out of date.
          description: "{{ $labels.job }} cannot watch {{ $labels.kind }} objects. Check its RBAC and its route to the API server."
