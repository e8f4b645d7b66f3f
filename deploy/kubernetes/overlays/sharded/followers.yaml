# These pods need no probes: they serve no port, and exit when the first node's heartbeat stops.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gausscore-follower
spec:
  replicas: 3
  ordinals: { start: 1 }
  podManagementPolicy: Parallel
  serviceName: gausscore-rendezvous
  selector:
    matchLabels: { app.kubernetes.io/name: gausscore-follower }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gausscore-follower }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: gausscore
          image: gausscore
          command: [torchrun, --node-rank, $(NODE_RANK), --no-python, gausscore, serve]
          envFrom:
            - configMapRef: { name: gausscore-ranks }
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - { name: GAUSSCORE_HOST, value: 127.0.0.1 }  # never bound here; the image's would call for a token
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { cpu: "2", memory: 8Gi, nvidia.com/gpu: 1 }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: gausscore-models, readOnly: true }
        - name: cache
          emptyDir: { sizeLimit: 1Gi }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
