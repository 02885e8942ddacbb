# Gatekeeper's own webhook admits a pod whenever Gatekeeper is down or slow. This one refuses it,
# in the namespaces that the constraints cover and nowhere else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: imgmeta-gatekeeper
webhooks:
  - name: imgmeta.validation.gatekeeper.sh
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: gatekeeper-system, name: gatekeeper-webhook-service, path: /v1/admit}
      # Replace with Gatekeeper's CA certificate, in base64.
      caBundle: CA_BUNDLE
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers, replicationcontrollers]}
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets]}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs]}
    matchConditions:
      # So that a finalizer can be removed while Gatekeeper is down.
      - name: spec-changes
        expression: oldObject == null || object.spec != oldObject.spec
