groups:
  - name: imgmeta
    rules:
      - alert: ImgmetaDown
        expr: |
          max by (namespace, job) (max_over_time(imgmeta_build_info[1h]))
            unless max by (namespace, job) (imgmeta_build_info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No replica of the daemon answers.
          description: "{{ $labels.job }} has stopped reporting. Under failurePolicy Ignore, pods are admitted unpinned and unchecked."

      - alert: ImgmetaMetricsWithheld
        # Every daemon has imgmeta_tasks, and shows it to a named scraper only.
        expr: max by (namespace, job) (imgmeta_build_info) unless max by (namespace, job) (imgmeta_tasks)
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Prometheus gets only the open series.
          description: "The alerts on quotas, Valkey, the disk cache and workloads cannot fire for {{ $labels.job }}. Give Prometheus a scraper's token."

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

      - alert: ImgmetaCacheTooSmall
        expr: sum by (namespace, job) (rate(imgmeta_cache_warming_skipped_total[15m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The cluster's images do not all fit in the cache.
          description: "{{ $labels.job }} leaves some unwarmed, so their pods wait for a registry. Raise its memory limit, or --cache-size if that is set."

      - alert: ImgmetaMemoryExhausted
        expr: sum by (namespace, job) (rate(imgmeta_memory_refusals_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Calls are refused for want of memory.
          description: "{{ $labels.job }} is refusing its heaviest callers as OVERLOADED. Slow them down, or raise its memory limit."

      - alert: ImgmetaTurningCallersAway
        # One refusal can be a pod that was not made, so this does not wait.
        expr: sum by (namespace, job, what) (increase(imgmeta_turned_away_total{what=~"call|connection"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Callers are being turned away.
          description: "{{ $labels.job }} has no room for some callers' {{ $labels.what }}s. Its log line `turning callers away` names the limit."

      - alert: ImgmetaConnectionFlood
        expr: sum by (namespace, job) (rate(imgmeta_turned_away_total{what="unproven_connection"}[5m])) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Something with no role opens more connections than the daemon keeps.
          description: "{{ $labels.job }} is closing connections that made no authorised call. Its log line `turning callers away` has their address."

      - alert: ImgmetaConnectionsTimingOut
        # A few are usual: an HTTP client opens spare connections in a burst.
        expr: sum by (namespace, job) (increase(imgmeta_turned_away_total{what="silent_connection"}[5m])) > 50
        labels:
          severity: warning
        annotations:
          summary: Many connections make no call in time.
          description: "{{ $labels.job }} has closed {{ $value | humanize }} of them in 5 minutes. Its log line `turning callers away` has their address."

      - alert: ImgmetaCallersUnauthorized
        expr: sum by (namespace, job) (rate(imgmeta_turned_away_total{what="unauthorized_call"}[5m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Calls keep coming with a wrong token, or with no role.
          description: "{{ $labels.job }} refuses them. If they are a webhook's, pods pass unchecked or are refused. Its log line `turning callers away` says what they lack."

      - alert: ImgmetaSharedCacheFailing
        expr: sum by (namespace, job) (rate(imgmeta_shared_cache_operations_total{result="error"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Valkey is unreachable or refuses commands.
          description: "Refusals and invalidations in {{ $labels.job }} may not reach its other replicas. Its log has the cause."

      - alert: ImgmetaDiskCacheFailing
        expr: sum by (namespace, job) (rate(imgmeta_disk_cache_operations_total{result="error"}[5m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: The cache's folder cannot be used.
          description: "After a restart, {{ $labels.job }} will pull every image again. Its log has the cause."

      - alert: ImgmetaTrustPolicyInvalid
        expr: max by (namespace, job) (imgmeta_trust_policy_reload_failing) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The trust policy does not load.
          description: "{{ $labels.job }} still trusts the signers of its last good policy, and will not start again. Its log names the line."

      - alert: ImgmetaPodsUnchecked
        expr: sum by (namespace, job) (rate(imgmeta_admissions_total{result="unchecked"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The webhook admits pods whose images it cannot read.
          description: "{{ $labels.job }} neither pins nor checks those pods. kubectl shows each one's cause as a warning."

      - alert: ImgmetaWebhookUnreachable
        # A call that never arrives is known only to the API server, so Prometheus must scrape that.
        expr: |
          sum by (name) (increase(apiserver_admission_webhook_fail_open_count{name=~"(mutate|validate|warn|audit).*imgmeta.*"}[15m])) > 0
          or sum by (name) (increase(apiserver_admission_webhook_rejection_count{
            name=~"(reset|mutate|validate).*imgmeta.*", error_type="calling_webhook_error"}[15m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The API server's calls to the webhook fail.
          description: "Pods pass {{ $labels.name }} unchecked or, under failurePolicy Fail, are refused. `imgmeta doctor` names the cause."

  # These need --workload-metrics.
  - name: imgmeta-workloads
    rules:
      - alert: ImgmetaImageUnpullable
        # An outage says nothing about the image, and would raise this for every workload at once.
        expr: |
          max by (namespace, job, workload_namespace, workload_kind, workload, workload_container, image, reason) (
            imgmeta_workload_image_status{status="failing", reason!~"(REGISTRY|CLUSTER)_UNAVAILABLE|PROVIDER_FAILED|RATE_LIMITED|OVERLOADED"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A workload's next pod would not start.
          description: "{{ $labels.workload_kind }} {{ $labels.workload_namespace }}/{{ $labels.workload }} cannot pull {{ $labels.image }}: {{ $labels.reason }}."

      - alert: ImgmetaImageDrifted
        expr: |
          max by (namespace, job, workload_namespace, workload_kind, workload, workload_container, image) (
            imgmeta_workload_image_running_pods{drifted="true"}
          ) > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: Pods run an image that their tag no longer names.
          description: "{{ $labels.workload_kind }} {{ $labels.workload_namespace }}/{{ $labels.workload }} runs another {{ $labels.image }} than the registry has now."

      - alert: ImgmetaWorkloadSeriesDropped
        expr: max by (namespace, job) (imgmeta_workload_series_dropped) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Some containers have no series.
          description: "{{ $labels.job }} leaves out {{ $value }} series, healthy containers' first. Raise --workload-metrics-max-series."
