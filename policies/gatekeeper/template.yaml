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
          resource.kind == "CronJob"
        } else := resource.spec.template.spec if {
          resource.spec.template
        } else := resource.spec

        images(resource) := {container.image |
          some list in ["initContainers", "containers", "ephemeralContainers"]
          some container in pod_spec(resource)[list]
        }

        # Gatekeeper caches answers by key, so the key says whose credentials gave the answer.
        key(image) := json.marshal({
          "image": image,
          "namespace": input.review.namespace,
          "serviceAccount": object.get(pod_spec(input.review.object), "serviceAccountName", ""),
          "pullSecrets": [secret.name | some secret in pod_spec(input.review.object).imagePullSecrets],
        })

        # Only new images, so that an old pod can still be relabelled or deleted.
        new_images := images(input.review.object) - images(object.get(input.review, "oldObject", {}))

        reply := external_data({"provider": "imgmeta", "keys": [key(image) | some image in new_images]}) if {
          count(new_images) > 0
        }

        answered := {pair[0] | some list in ["responses", "errors"]; some pair in reply[list]}

        default outage := "no answer"

        outage := reply.system_error if reply.system_error != ""

        is_answered(image) if key(image) in answered

        violation contains {"msg": sprintf("imgmeta could not read %s: %s", [image, outage])} if {
          some image in new_images
          not is_answered(image)
        }

        violation contains {"msg": sprintf("%s cannot be read: %s", [json.unmarshal(pair[0]).image, pair[1]])} if {
          some pair in reply.errors
        }

        violation contains {"msg": sprintf("%s may not be what it seems: %s", [pair[1].image, caveat.message])} if {
          some pair in reply.responses
          some caveat in pair[1].provenance.caveats
          caveat.reason in {"AMBIGUOUS_IMAGE", "PLATFORM_UNREAD"}
        }

        # One for each of the daemon's --platforms that the image offers.
        configs contains [sprintf("%s (%s)", [pair[1].image, config.platform]), config] if {
          some pair in reply.responses
          some config in pair[1].allConfigs
        }

        violation contains {"msg": sprintf("%s runs as root", [name])} if {
          input.parameters.refuseRoot
          some [name, config] in configs
          regex.match(`^(root|[+-]?0+)?(:|$)`, config.user)
        }

        violation contains {"msg": sprintf("%s lacks the label %s", [name, label])} if {
          some [name, config] in configs
          some label in input.parameters.requiredLabels
          object.get(config.labels, label, "") == ""
        }

        violation contains {"msg": sprintf("%s was not built in the last %v days", [name, days])} if {
          days := input.parameters.maxAgeDays
          some [name, config] in configs
          not is_recent(config, days)
        }

        is_recent(config, days) if {
          time.parse_rfc3339_ns(config.created) > time.add_date(time.now_ns(), 0, 0, 0 - days)
        }
