apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata:
  name: imagemetadata
  annotations:
    description: Judges images by what imgmeta reads with the pod's own credentials.
spec:
  crd:
    spec:
      names:
        kind: ImageMetadata
      validation:
        openAPIV3Schema:
          type: object
          properties:
            refuseRoot:
              type: boolean
            requiredLabels:
              type: array
              items:
                type: string
            maxAgeDays:
              type: integer
              minimum: 1
  targets:
    - target: admission.k8s.gatekeeper.sh
      rego: |
        package imagemetadata

        import future.keywords

        pod_spec(resource) := resource.spec.jobTemplate.spec.template.spec if {
          resource.spec.jobTemplate
        } else := resource.spec.template.spec if {
          resource.spec.template
        } else := resource.spec

        spec := pod_spec(input.review.object)

        default is_due := true

        is_due := false if input.review.operation == "DELETE"

        # So that an old pod can still be relabelled, and an old workload scaled.
        is_due := false if spec == pod_spec(input.review.oldObject)

        # Gatekeeper reuses the answer to a key for minutes, in which a tag may move. Each admission
        # has a uid of its own, so only audits, which have none, share an answer.
        key := json.marshal({
          "namespace": input.review.namespace,
          "pod": {"spec": spec},
          "uid": object.get(input.review, "uid", ""),
        })

        reply := external_data({"provider": "imgmeta", "keys": [key]}) if is_due

        answer := reply.responses[0][1]

        images := array.concat(answer.containers, answer.volumes)

        error := reply.errors[0][1] if {
          count(reply.errors) > 0
        } else := reply.system_error if {
          reply.system_error != ""
        } else := "no answer"

        violation contains {"msg": sprintf("imgmeta could not read the images: %s", [error])} if {
          is_due
          not images
        }

        violation contains {"msg": sprintf("%s fails with %s: %s", [image.image, image.failure.reason, image.failure.message])} if {
          some image in images
        }

        # Most pods have the first of these caveats. The second does not matter, since each platform is judged.
        violation contains {"msg": sprintf("%s has the caveat %s: %s", [image.image, caveat.reason, caveat.message])} if {
          some image in images
          some caveat in image.provenance.caveats
          not caveat.reason in {"NODE_MAY_HOLD_OLDER", "PLATFORMS_DIFFER"}
        }

        violation contains {"msg": sprintf("%s (%s) may run as root", [image.image, config.platform])} if {
          input.parameters.refuseRoot
          some image in answer.containers
          some config in image.allConfigs
          some list in ["initContainers", "containers", "ephemeralContainers"]
          some container in spec[list]
          container.name == image.name
          may_be_root(container, config)
        }

        run_as_user(container) := container.securityContext.runAsUser if {
          is_number(container.securityContext.runAsUser)
        } else := spec.securityContext.runAsUser if {
          is_number(spec.securityContext.runAsUser)
        }

        may_be_root(container, _) if run_as_user(container) == 0

        # The kubelet's rule for runAsNonRoot: a name may stand for 0.
        may_be_root(container, config) if {
          not startswith(config.platform, "windows")
          not run_as_user(container)
          not regex.match(`^[+]?0*[1-9][0-9]*(:|$)`, config.user)
        }

        may_be_root(_, config) if {
          startswith(config.platform, "windows")
          lower(config.user) in {"", "containeradministrator"}
        }

        may_be_root(container, _) if {
          some owner in [spec, container]
          lower(owner.securityContext.windowsOptions.runAsUserName) == "containeradministrator"
        }

        violation contains {"msg": sprintf("%s (%s) lacks the label %s", [image.image, config.platform, label])} if {
          some image in images
          some config in image.allConfigs
          some label in input.parameters.requiredLabels
          object.get(config.labels, label, "") == ""
        }

        violation contains {"msg": sprintf("%s (%s) was not built in the last %d days", [image.image, config.platform, days])} if {
          days := input.parameters.maxAgeDays
          some image in images
          some config in image.allConfigs
          not is_recent(config, days)
          not is_age_exempt(image.image)
        }

        is_recent(config, days) if {
          time.parse_rfc3339_ns(config.created) > time.add_date(time.now_ns(), 0, 0, 0 - days)
        }

        # An image's age counts when someone chooses it. Otherwise a workload would lose its pods one by one
        # from the day that its image grew too old.
        is_age_exempt(image) if {
          old := pod_spec(input.review.oldObject)
          some list in ["initContainers", "containers", "ephemeralContainers"]
          old[list][_].image == image
        }

        is_age_exempt(image) if {
          old := pod_spec(input.review.oldObject)
          old.volumes[_].image.reference == image
        }

        is_age_exempt(_) if {
          some owner in input.review.object.metadata.ownerReferences
          owner.controller
          is_controller(input.review.userInfo.username, owner)
        }

        # Anyone can claim an owner, but not these users.
        is_controller(user, _) if user == "system:kube-controller-manager"

        is_controller(user, _) if startswith(user, "system:serviceaccount:kube-system:")

        # An operator, whose resource's group has a dot, in another namespace than the tenant's.
        is_controller(user, owner) if {
          contains(owner.apiVersion, ".")
          startswith(user, "system:serviceaccount:")
          not startswith(user, sprintf("system:serviceaccount:%s:", [input.review.namespace]))
        }
