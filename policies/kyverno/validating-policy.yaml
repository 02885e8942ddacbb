# Judges a pod's new images by the facts that imgmeta's webhook writes on it, so Kyverno needs no
# token. The rules are those of ../kubernetes/images.yaml. Delete this before you uninstall imgmeta.
apiVersion: policies.kyverno.io/v1
kind: ValidatingPolicy
metadata:
  name: imgmeta-images
spec:
  failurePolicy: Fail
  validationActions: [Deny]
  # Only a pod has facts, and only those that admission has just written can be trusted.
  autogen:
    podControllers:
      controllers: []
  evaluation:
    background:
      enabled: false
  matchConstraints:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
      # So that one label steps back from refusing.
      matchExpressions:
        - {key: imgmeta/admit, operator: NotIn, values: [warn, audit]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
  variables:
    # The images of the pod after the change, and then before it. For no pod, Kyverno gives an empty object.
    - name: named
      expression: >-
        [object, oldObject].map(pod, pod == null || !has(pod.spec) ? [] :
          (pod.spec.containers + pod.spec.?initContainers.orValue([]) + pod.spec.?ephemeralContainers.orValue([]))
            .map(c, {'name': string(c.name), 'image': string(c.image)}) +
          pod.spec.?volumes.orValue([]).filter(v, has(v.image))
            .map(v, {'name': 'volume:' + string(v.name), 'image': string(v.image.reference)}))
    # So that an old pod can still be relabelled.
    - name: added
      expression: variables.named[0].filter(i, !(i in variables.named[1]))
    # An ephemeral container has its facts in its environment, since adding one changes no annotation.
    - name: facts
      expression: >-
        request.?subResource.orValue('') == 'ephemeralcontainers'
        ? object.spec.ephemeralContainers.filter(c, c.name == variables.added[0].name)[0].?env.orValue([])
            .filter(e, e.name.startsWith('imgmeta.'))
            .map(e, {'fact': string(e.name).substring(8), 'value': string(e.?value.orValue(''))})
        : object.metadata.?annotations.orValue({}).filter(key, key.startsWith('imgmeta/'))
            .map(key, {'fact': string(key).substring(8), 'value': string(object.metadata.annotations[key])})
    - name: admitted
      expression: variables.facts.filter(f, f.fact == 'admitted').map(f, f.value).join('')
    # Each of these is a list of NAME=VALUE.
    - name: digests
      expression: variables.facts.filter(f, f.fact == 'digests').map(f, f.value).join(',').split(',')
    - name: platforms
      expression: variables.facts.filter(f, f.fact == 'platforms').map(f, f.value).join(',').split(',')
    - name: users
      expression: variables.facts.filter(f, f.fact == 'users').map(f, f.value).join(',').split(',')
    - name: labels
      expression: variables.facts.filter(f, f.fact == 'labels').map(f, f.value).join(',').split(',')
    - name: built
      expression: variables.facts.filter(f, f.fact == 'built').map(f, f.value).join(',').split(',')
    - name: caveats
      expression: variables.facts.filter(f, f.fact == 'caveats').map(f, f.value).join(',').split(',')
    - name: failures
      expression: variables.facts.filter(f, f.fact == 'failures').map(f, f.value).join(',').split(',')
    - name: described
      expression: >-
        variables.added.map(i, {
          'name': string(i.name),
          'image': string(i.image),
          'digest': variables.digests.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'platforms': variables.platforms.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'users': variables.users.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'labels': variables.labels.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'built': variables.built.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'caveats': variables.caveats.filter(e, e.startsWith(i.name + '=')).map(e, e.split('=')[1]).join(''),
          'failure': variables.failures.filter(e, e.startsWith(i.name + '=')).map(e, ': ' + e.split('=')[1]).join('')
        })
    - name: replaces
      expression: variables.facts.exists(f, f.fact == 'replacement')
    # The containers that the kubelet would not start as root, whatever their images say.
    - name: confined
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).filter(c,
          c.?securityContext.?runAsNonRoot.orValue(object.spec.?securityContext.?runAsNonRoot.orValue(false)) ||
          c.?securityContext.?runAsUser.orValue(object.spec.?securityContext.?runAsUser.orValue(0)) > 0
        ).map(c, string(c.name))
    # A deleted tag must not take down a workload whose nodes hold the image.
    - name: images
      expression: >-
        variables.described.filter(i, i.digest != '' || i.platforms != '' ||
          !(variables.replaces && (i.name in variables.confined || i.name.startsWith('volume:'))))
    - name: unread
      expression: >-
        variables.images.filter(i, i.digest == '' && i.platforms == '')
          .map(i, i.image + ' could not be read, or would not start' + i.failure)
    # The platforms' difference does not matter, since each is judged.
    - name: doubts
      expression: >-
        variables.images.filter(i, !(i.caveats in ['', 'PLATFORMS_DIFFER'])).map(i, i.image + ' has the caveat ' + i.caveats)
    # A name may stand for 0. On Windows, the image must name a user.
    - name: roots
      expression: >-
        variables.images.filter(i, !i.name.startsWith('volume:') && !i.users.split(' ').all(user,
          user.matches('^[1-9][0-9]*$') ||
          (user.startsWith('windows:') && !(user.lowerAscii() in ['windows:', 'windows:containeradministrator']))
        )).map(i, i.image)
    - name: administrators
      expression: >-
        ([object.spec] + object.spec.containers + object.spec.?initContainers.orValue([]) + object.spec.?ephemeralContainers.orValue([]))
          .filter(owner, owner.?securityContext.?windowsOptions.?runAsUserName.orValue('').lowerAscii() == 'containeradministrator')
    # An artifact in a volume has no config to judge.
    - name: configured
      expression: variables.images.filter(i, !i.name.startsWith('volume:') || i.platforms != '')
    - name: unlabelled
      expression: variables.configured.filter(i, !('source' in i.labels.split(' '))).map(i, i.image)
    # 2160h is 90 days.
    - name: outdated
      expression: >-
        variables.configured.filter(i, i.built == '' || timestamp(i.built) < timestamp(variables.admitted) - duration('2160h'))
          .map(i, i.image)
    # So that no workload drains as its image ages. Each run of a CronJob is a new Job, with nothing to replace.
    - name: carriesOn
      expression: >-
        variables.replaces ||
        request.userInfo.username == 'system:serviceaccount:kube-system:job-controller' ||
        (request.userInfo.username == 'system:kube-controller-manager' &&
          object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Job'))
  validations:
    # Keep the first three. Anywhere else a tenant can write the annotations.
    - expression: size(variables.added) == 0 || namespaceObject.metadata.?labels[?'imgmeta/admit'].orValue('') == 'enabled'
      message: the namespace needs the label imgmeta/admit=enabled, or nothing is known of its images
    - expression: size(variables.added) == 0 || variables.admitted != ''
      message: imgmeta did not answer for this pod, so nothing is known of its images
    - expression: size(variables.unread) == 0
      messageExpression: variables.unread.join('; ')
    - expression: size(variables.doubts) == 0
      messageExpression: variables.doubts.join('; ')
    - expression: size(variables.roots) == 0
      messageExpression: variables.roots.join(', ') + ' may run as root'
    - expression: size(variables.added) == 0 || size(variables.administrators) == 0
      message: ContainerAdministrator may run as root
    - expression: size(variables.unlabelled) == 0
      messageExpression: variables.unlabelled.join(', ') + ' lacks the label org.opencontainers.image.source'
    - expression: size(variables.outdated) == 0 || variables.carriesOn
      messageExpression: variables.outdated.join(', ') + ' was not built in the last 90 days'
