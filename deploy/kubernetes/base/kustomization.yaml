# Read-only replicas, fed from one models volume. Create the secret `gausscore` first; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, services.yaml, scaling.yaml, models.yaml]
labels:
  - pairs: { app.kubernetes.io/name: gausscore }
    includeSelectors: true
images:
  - { name: gausscore, newTag: cpu }
