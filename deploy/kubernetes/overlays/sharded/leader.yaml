apiVersion: apps/v1
kind: Deployment
metadata:
  name: gausscore
spec:
  replicas: 1
  strategy: { type: Recreate, rollingUpdate: null }  # two first nodes would share one rendezvous address
  template:
    spec:
      containers:
        - name: gausscore
          command: [torchrun, --node-rank, "0", --no-python, gausscore, serve]
          envFrom:
            - configMapRef: { name: gausscore-ranks }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }  # for NCCL
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
$patch: delete
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gausscore
---
$patch: delete
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gausscore
