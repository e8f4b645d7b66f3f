# A busy GPU leaves the CPU idle, so this follows the queue. It needs a custom metrics adapter for Prometheus.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gausscore
spec:
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: { name: gausscore_calls_in_progress }
        target: { type: AverageValue, averageValue: "64" }
