# TLS from the secret `gausscore-tls`, such as cert-manager makes. A renewal needs no restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: gausscore
      spec:
        template:
          spec:
            containers:
              - name: gausscore
                env:
                  - { name: GAUSSCORE_TLS_CERTIFICATE, value: /tls/tls.crt }
                  - { name: GAUSSCORE_TLS_KEY, value: /tls/tls.key }
                volumeMounts:
                  - { name: tls, mountPath: /tls, readOnly: true }
            volumes:
              - name: tls
                secret: { secretName: gausscore-tls }
