# Where the nodes find the first one, which is ready only after they have.
apiVersion: v1
kind: Service
metadata:
  name: gausscore-rendezvous
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: gausscore }
  ports:
    - { name: store, port: 29500 }
---
# The ranks' ports are picked at random and ask for no credentials, so only other ranks may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gausscore-ranks
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/part-of: gausscore-sharded }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/part-of: gausscore-sharded }
    - ports:  # by name: on a follower, which declares none, the same numbers could be a rank's
        - port: grpc
        - port: health
        - port: metrics
