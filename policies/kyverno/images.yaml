# Judges images by what imgmeta reads with the pod's own credentials. It is one rule, so that every
# check judges the same answer. Delete a condition at the end to drop its check, but keep the first
# two: the others pass over an image that could not be read.
#
# Kyverno evaluates any double braces in what it substitutes. So the pod is sent in base64, and
# messages use the shallow form, which starts with a dash.
apiVersion: kyverno.io/v1
kind: ClusterPolicy
metadata:
  name: imgmeta-images
spec:
  background: false
  rules:
    - name: images
      match:
        any:
          - resources:
              kinds: [Pod, Deployment, StatefulSet, DaemonSet, ReplicaSet, ReplicationController, Job, CronJob]
              operations: [CREATE, UPDATE]
              namespaceSelector:
                matchLabels:
                  imgmeta/policies: enabled
      # So that an old pod can still be relabelled, and an old workload scaled.
      preconditions:
        all:
          - key: >-
              {{ (request.object.spec | jobTemplate.spec.template.spec || template.spec || @)
              != (request.oldObject.spec | jobTemplate.spec.template.spec || template.spec || @) }}
            operator: Equals
            value: true
      context:
        - name: answer
          apiCall:
            method: POST
            service:
              url: https://imgmeta.imgmeta-system.svc:8443/imgmeta.v1.ImageMetadataService/ResolvePod
              # Replace with the daemon's CA certificate, in PEM.
              caBundle: CA_BUNDLE
              headers:
                # Kyverno opens a connection for each call, and would leave it open.
                - {key: Connection, value: close}
                # With a deadline, the daemon gives a stale answer in time when a registry hangs.
                - {key: Connect-Timeout-Ms, value: "4000"}
            data:
              - {key: namespace, value: "{{ request.namespace }}"}
              - {key: podJson, value: "{{ base64_encode(to_string(request.object)) }}"}
              - {key: allPlatforms, value: true}
              # Asks the registry whether a tag has moved. Zero would also pass over static entries.
              - {key: freshness, value: {maxAge: 0.001s}}
        - name: resolved
          variable:
            jmesPath: "[answer.containers, answer.volumes][]"
        - name: failures
          variable:
            jmesPath: >-
              resolved[?failure].join('', [image, ' fails with ', failure.reason, ': ', failure.message])
        # Most pods have the first of these caveats. The second does not matter, since each platform is judged.
        - name: doubts
          variable:
            jmesPath: >-
              resolved[].provenance.caveats[]
              | [?!contains(['NODE_MAY_HOLD_OLDER', 'PLATFORMS_DIFFER'], reason)].join(': ', [reason, message])

        - name: podSpec
          variable:
            jmesPath: request.object.spec | jobTemplate.spec.template.spec || template.spec || @
        - name: declared
          variable:
            jmesPath: podSpec.[initContainers, containers, ephemeralContainers][] | [?@]
        - name: podUser
          variable:
            jmesPath: not_null(podSpec.securityContext.runAsUser, `-1`)
        # The API server has checked that these names are DNS labels, so they are safe to substitute.
        - name: nonRootByPod
          variable:
            jmesPath: declared[?not_null(securityContext.runAsUser, `{{ podUser }}`) > `0`].name
        - name: rootByPod
          variable:
            jmesPath: declared[?not_null(securityContext.runAsUser, `{{ podUser }}`) == `0`].image
        - name: administrators
          variable:
            jmesPath: >-
              [podSpec, declared][].securityContext.windowsOptions.runAsUserName
              | [?to_lower(@) == 'containeradministrator']
        # The kubelet's rule for runAsNonRoot: a name may stand for 0.
        - name: rootOnLinux
          variable:
            jmesPath: >-
              answer.containers[?!contains(`{{ nonRootByPod }}`, name) && allConfigs[?
                !starts_with(platform, 'windows') && !regex_match('^[+]?0*[1-9][0-9]*(:|$)', user)
              ]].image
        - name: rootOnWindows
          variable:
            jmesPath: >-
              answer.containers[?allConfigs[?
                starts_with(platform, 'windows') && contains(['', 'containeradministrator'], to_lower(user))
              ]].image
        - name: roots
          variable:
            jmesPath: "[rootByPod, administrators, rootOnLinux, rootOnWindows][]"

        - name: unlabelled
          variable:
            jmesPath: >-
              resolved[?allConfigs[?!(labels."org.opencontainers.image.source")]].image
        # An image's age counts when someone chooses it. Otherwise a workload would lose its pods one by
        # one from the day that its image grew too old. The pattern makes these safe to substitute.
        - name: kept
          variable:
            jmesPath: >-
              request.oldObject.spec | jobTemplate.spec.template.spec || template.spec || @
              | [initContainers[].image, containers[].image, ephemeralContainers[].image, volumes[].image.reference][]
              | [?@ && regex_match('^[A-Za-z0-9_.:/@-]+$', @)]
            default: []
        - name: creator
          variable:
            jmesPath: request.userInfo.username || 'unknown'
        - name: controllers
          variable:
            jmesPath: request.object.metadata.ownerReferences[?controller].apiVersion
            default: []
        # Anyone can claim an owner, but not these users. An operator's resource has a dot in its group.
        - name: isFromController
          variable:
            jmesPath: >-
              length(controllers) > `0` && (creator == 'system:kube-controller-manager'
              || starts_with(creator, 'system:serviceaccount:kube-system:')
              || (contains(controllers[0], '.') && starts_with(creator, 'system:serviceaccount:')
              && !starts_with(creator, join('', ['system:serviceaccount:', request.namespace, ':']))))
        # 2160h is 90 days.
        - name: outdated
          variable:
            jmesPath: >-
              resolved[?`{{ isFromController }}` == `false` && !contains(`{{ kept }}`, image)
              && allConfigs[?!created || time_before(created, time_add(time_now_utc(), '-2160h'))]].image
      validate:
        failureAction: Enforce
        allowExistingViolations: false
        deny:
          conditions:
            any:
              - key: "{{ length(failures) }}"
                operator: GreaterThan
                value: 0
                message: "{{- join('; ', failures) }}"
              - key: "{{ length(doubts) }}"
                operator: GreaterThan
                value: 0
                message: "an image has the caveat {{- join('; ', doubts) }}"
              - key: "{{ length(roots) }}"
                operator: GreaterThan
                value: 0
                message: "{{- join(', ', roots) }} may run as root"
              - key: "{{ length(unlabelled) }}"
                operator: GreaterThan
                value: 0
                message: "{{- join(', ', unlabelled) }} lacks the label org.opencontainers.image.source"
              - key: "{{ length(outdated) }}"
                operator: GreaterThan
                value: 0
                message: "{{- join(', ', outdated) }} was not built in the last 90 days"
