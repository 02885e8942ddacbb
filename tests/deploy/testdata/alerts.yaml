# promtool unit tests. Each series' job says whether it should raise an alert.
rule_files: [../../../helm/library/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'imgmeta_build_info{job="gone"}', values: 1x50 stale}
      - {series: 'imgmeta_build_info{job="replaced",instance="old"}', values: 1x50 stale}
      - {series: 'imgmeta_build_info{job="replaced",instance="new"}', values: _x52 1x18}
      - {series: 'imgmeta_tasks{job="replaced"}', values: 9x70}
      - {series: 'imgmeta_build_info{job="unnamed"}', values: 1x70}

      - {series: 'imgmeta_lookups_total{job="cold",result="miss"}', values: 0+60x70}
      - {series: 'imgmeta_lookups_total{job="cold",result="hit"}', values: 0+20x70}
      - {series: 'imgmeta_lookups_total{job="warm",result="miss"}', values: 0+60x70}
      - {series: 'imgmeta_lookups_total{job="warm",result="hit"}', values: 0+600x70}
      - {series: 'imgmeta_lookups_total{job="idle",result="miss"}', values: 0+1x70}

      - {series: 'imgmeta_lookups_total{job="outage",result="stale"}', values: 0+1x70}
      - {series: 'imgmeta_lookups_total{job="blip",result="stale"}', values: 0x65 9x5}

      - {series: 'imgmeta_registry_quota_remaining{job="spent",host="registry.example"}', values: 3x70}
      - {series: 'imgmeta_registry_quota_remaining{job="plenty",host="registry.example"}', values: 80x70}

      - {series: 'imgmeta_bindings{job="refused",state="failing"}', values: 2x70}
      - {series: 'imgmeta_bindings{job="fine",state="failing"}', values: 0x70}
      - {series: 'imgmeta_bindings{job="fine",state="ready"}', values: 9x70}

      - {series: 'imgmeta_watch_last_success_timestamp_seconds{job="stuck",kind="Pod"}', values: 60x70}
      - {series: 'imgmeta_watch_up{job="never-listed",kind="Pod"}', values: 0x70}
      - {series: 'imgmeta_watch_last_success_timestamp_seconds{job="current",kind="Pod"}', values: 0+60x70}
      - {series: 'imgmeta_watch_up{job="current",kind="Pod"}', values: 1x66 0 1x3}

      - {series: 'imgmeta_cache_warming_skipped_total{job="outgrown"}', values: 0+5x70}
      - {series: 'imgmeta_cache_warming_skipped_total{job="enlarged"}', values: 0+5x30 150x40}

      - {series: 'imgmeta_memory_refusals_total{job="swamped"}', values: 0+5x70}
      - {series: 'imgmeta_turned_away_total{job="crowded",what="call"}', values: 0x68 1 1}
      - {series: 'imgmeta_turned_away_total{job="recovered",what="connection"}', values: 0x50 9x20}
      - {series: 'imgmeta_turned_away_total{job="flooded",what="unproven_connection"}', values: 0+900x70}
      - {series: 'imgmeta_turned_away_total{job="stalled",what="silent_connection"}', values: 0x68 200 200}
      - {series: 'imgmeta_turned_away_total{job="spare",what="silent_connection"}', values: 0+2x70}
      - {series: 'imgmeta_turned_away_total{job="role-lost",what="unauthorized_call"}', values: 0x60 1+1x9}
      - {series: 'imgmeta_turned_away_total{job="one-typo",what="unauthorized_call"}', values: 0x66 1x3}
      - {series: 'imgmeta_memory_refusals_total{job="burst"}', values: 0x65 90x5}

      - {series: 'imgmeta_shared_cache_operations_total{job="full",result="error"}', values: 0+5x70}
      - {series: 'imgmeta_shared_cache_operations_total{job="fine",result="miss"}', values: 0+5x70}
      - {series: 'imgmeta_disk_cache_operations_total{job="read-only",result="error"}', values: 0+5x70}
      - {series: 'imgmeta_disk_cache_operations_total{job="fine",result="miss"}', values: 0+5x70}

      - {series: 'imgmeta_trust_policy_reload_failing{job="mistyped"}', values: 1x70}
      - {series: 'imgmeta_trust_policy_reload_failing{job="mended"}', values: 1x30 0x40}
      - {series: 'imgmeta_admissions_total{job="blind",result="unchecked"}', values: 0+1x70}
      - {series: 'imgmeta_admissions_total{job="strict",result="denied"}', values: 0+1x70}

      - {series: 'apiserver_admission_webhook_fail_open_count{name="mutate.imgmeta.cut-off.svc"}', values: 0+1x70}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="mutate.imgmeta.mended.svc"}', values: 0+1x30 30x40}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="mutate.another.example"}', values: 0+1x70}
      - {series: 'apiserver_admission_webhook_rejection_count{name="validate.imgmeta.closed.svc",error_type="calling_webhook_error"}', values: 0+1x70}
      - {series: 'apiserver_admission_webhook_rejection_count{name="validate.imgmeta.strict.svc",error_type="no_error"}', values: 0+1x70}

      - {series: 'imgmeta_workload_image_status{job="deleted",status="failing",reason="IMAGE_NOT_FOUND"}', values: 1x70}
      - {series: 'imgmeta_workload_image_status{job="outage",status="failing",reason="REGISTRY_UNAVAILABLE"}', values: 1x70}
      - {series: 'imgmeta_workload_image_running_pods{job="moved",drifted="true"}', values: 2x70}
      - {series: 'imgmeta_workload_image_running_pods{job="rolling-out",drifted="true"}', values: _x50 2x20}
      - {series: 'imgmeta_workload_series_dropped{job="capped"}', values: 40x70}
      - {series: 'imgmeta_workload_series_dropped{job="fine"}', values: 0x70}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="ImgmetaDown",job="gone"}', value: 1}
          - {labels: '{alertname="ImgmetaMetricsWithheld",job="unnamed"}', value: 1}
          - {labels: '{alertname="ImgmetaLowHitRate",job="cold"}', value: 1}
          - {labels: '{alertname="ImgmetaStaleAnswers",job="outage"}', value: 1}
          - {labels: '{alertname="ImgmetaRegistryQuotaLow",job="spent"}', value: 1}
          - {labels: '{alertname="ImgmetaBindingsFailing",job="refused"}', value: 1}
          - {labels: '{alertname="ImgmetaWatchLag",job="stuck"}', value: 1}
          - {labels: '{alertname="ImgmetaWatchLag",job="never-listed"}', value: 1}
          - {labels: '{alertname="ImgmetaCacheTooSmall",job="outgrown"}', value: 1}
          - {labels: '{alertname="ImgmetaMemoryExhausted",job="swamped"}', value: 1}
          - {labels: '{alertname="ImgmetaTurningCallersAway",job="crowded"}', value: 1}
          - {labels: '{alertname="ImgmetaConnectionFlood",job="flooded"}', value: 1}
          - {labels: '{alertname="ImgmetaConnectionsTimingOut",job="stalled"}', value: 1}
          - {labels: '{alertname="ImgmetaCallersUnauthorized",job="role-lost"}', value: 1}
          - {labels: '{alertname="ImgmetaSharedCacheFailing",job="full"}', value: 1}
          - {labels: '{alertname="ImgmetaDiskCacheFailing",job="read-only"}', value: 1}
          - {labels: '{alertname="ImgmetaTrustPolicyInvalid",job="mistyped"}', value: 1}
          - {labels: '{alertname="ImgmetaPodsUnchecked",job="blind"}', value: 1}
          - {labels: '{alertname="ImgmetaWebhookUnreachable"}', value: 2}
          - {labels: '{alertname="ImgmetaImageUnpullable",job="deleted"}', value: 1}
          - {labels: '{alertname="ImgmetaImageDrifted",job="moved"}', value: 1}
          - {labels: '{alertname="ImgmetaWorkloadSeriesDropped",job="capped"}', value: 1}
