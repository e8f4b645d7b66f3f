apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gausscore
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: gausscore }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gausscore
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: gausscore }
