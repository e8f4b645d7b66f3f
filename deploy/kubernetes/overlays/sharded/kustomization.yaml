# One server whose tables span four pods; see docs/scaling.md. The base's Deployment becomes torchrun's first node,
# which has the probes and takes the calls, and a StatefulSet runs the other nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu, followers.yaml, network.yaml]
labels:
  - pairs: { app.kubernetes.io/part-of: gausscore-sharded }
    includeTemplates: true
images:
  - { name: gausscore, newTag: cuda }
configMapGenerator:
  - name: gausscore-ranks
    literals:  # torchrun reads each of its options from a PET_ variable
      - PET_NNODES=4  # the StatefulSet's replicas, and one
      - PET_NPROC_PER_NODE=gpu
      - PET_MASTER_ADDR=gausscore-rendezvous
      - PET_MASTER_PORT=29500
      - GLOO_SOCKET_IFNAME=eth0
      - NCCL_SOCKET_IFNAME=eth0
patches:
  - path: leader.yaml
