# Judges images by what imgmeta reads with the pod's own credentials. Delete a rule to drop it, but
# keep the first: the others pass over an image that could not be read.
apiVersion: kyverno.io/v1
kind: ClusterPolicy
metadata:
  name: imgmeta-images
spec:
  background: false
  rules:
    - name: readable-image
      match: &workloads
        any:
          - resources:
              kinds: [Pod, Deployment, StatefulSet, DaemonSet, Job, CronJob]
              operations: [CREATE, UPDATE]
              namespaceSelector:
                matchLabels:
                  imgmeta/policies: enabled
      # So that an old pod can still be relabelled or deleted.
      preconditions: &changed
        all:
          - key: "{{ request.operation == 'CREATE' || request.object.spec != request.oldObject.spec }}"
            operator: Equals
            value: true
      context:
        - &resolved
          name: resolved
          apiCall:
            method: POST
            service:
              url: https://imgmeta.imgmeta-system.svc:8443/imgmeta.v1.ImageMetadataService/ResolvePod
              # Replace with the daemon's CA certificate, in PEM.
              caBundle: CA_BUNDLE
              # Kyverno opens a connection for each call, and would leave it open.
              headers:
                - {key: Connection, value: close}
            data:
              - {key: namespace, value: "{{ request.namespace }}"}
              - {key: pod, value: "{{ request.object }}"}
              - {key: allPlatforms, value: true}
        - name: faults
          variable:
            jmesPath: >-
              [
                resolved.containers[?contains(keys(@), 'failure')].failure.message,
                resolved.containers[?contains(keys(@), 'provenance')].provenance.caveats[]
                | [?contains(['AMBIGUOUS_IMAGE', 'PLATFORM_UNREAD', 'NEVER_PULLED'], reason)].message
              ][]
      validate:
        failureAction: Enforce
        allowExistingViolations: false
        message: "an image cannot be read: {{ join('; ', faults) }}"
        deny: &any-fault
          conditions:
            all:
              - {key: "{{ length(faults) }}", operator: GreaterThan, value: 0}

    - name: no-root-user
      match: *workloads
      preconditions: *changed
      context:
        - *resolved
        - name: faults
          variable:
            jmesPath: >-
              resolved.containers[?allConfigs[?regex_match('^(root|[+-]?0+)?(:|$)', user)]].image
      validate:
        failureAction: Enforce
        allowExistingViolations: false
        message: "{{ join(', ', faults) }} runs as root"
        deny: *any-fault

    - name: required-label
      match: *workloads
      preconditions: *changed
      context:
        - *resolved
        - name: faults
          variable:
            jmesPath: >-
              resolved.containers[?allConfigs[?!contains(keys(labels), 'org.opencontainers.image.source')]].image
      validate:
        failureAction: Enforce
        allowExistingViolations: false
        message: "{{ join(', ', faults) }} lacks the label org.opencontainers.image.source"
        deny: *any-fault

    - name: recent-image
      match: *workloads
      preconditions: *changed
      context:
        - *resolved
        - name: faults
          variable:
            # 2160h is 90 days.
            jmesPath: >-
              resolved.containers[?allConfigs[?
                !contains(keys(@), 'created') || time_before(created, time_add(time_now_utc(), '-2160h'))
              ]].image
      validate:
        failureAction: Enforce
        allowExistingViolations: false
        message: "{{ join(', ', faults) }} was not built in the last 90 days"
        deny: *any-fault
