apiVersion: apps/v1
kind: Deployment
metadata:
  name: gausscore
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      enableServiceLinks: false  # or the service would set GAUSSCORE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # the pause before SIGTERM, the server's grace period, and its exit
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: gausscore }
      containers:
        - name: gausscore
          image: gausscore
          env:
            - { name: GAUSSCORE_QUERY_TOKEN_FILE, value: /secrets/query-token }
            - { name: GAUSSCORE_MAX_CONNECTION_SECONDS, value: "300" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            failureThreshold: 900  # half an hour, to compile kernels and load models
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 }  # until the services have dropped this pod
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: cache, mountPath: /cache }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: gausscore-models, readOnly: true }
        - name: secrets
          secret: { secretName: gausscore }
        - name: cache
          emptyDir: { sizeLimit: 1Gi }
