apiVersion: apps/v1
kind: Deployment
metadata:
  name: gausscore
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }  # there may be no spare GPU
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: gausscore
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: 1 }
