apiVersion: v1
kind: Service
metadata:
  name: gausscore
spec:
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc }
---
# Its name resolves to every ready pod, so that a client spreads its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: gausscore-headless
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
